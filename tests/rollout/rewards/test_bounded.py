import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from rollout.rewards import bounded
from rollout.rewards.bounded import Bounded


@pytest.fixture(scope="module")
def evaluate():
    return Bounded(lambda source: eval(source, {"os": os, "signal": signal, "time": time}))


def test_one_fork_serves_until_a_call_uses_up_its_time(evaluate, monkeypatch):
    monkeypatch.setattr(bounded, "CPU_SECONDS", 0.1)
    pid = evaluate("os.getpid()")
    assert evaluate("time.sleep(0.2) or os.getpid()") == pid != os.getpid()
    assert evaluate("sum(range(10**15))") is False
    assert not psutil.pid_exists(pid)
    assert evaluate("1 < 2")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits the address space")
def test_a_call_cannot_take_all_the_memory(evaluate):
    assert evaluate("len(bytes(2**20))") == 2**20
    assert evaluate("len(bytes(2**31))") is False


def test_a_killed_fork_costs_no_answer(evaluate):
    os.kill(evaluate("os.getpid()"), signal.SIGKILL)
    assert evaluate("1 < 2")


def test_an_interrupted_call_does_not_answer_the_next(evaluate):
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            evaluate("os.kill(os.getppid(), signal.SIGUSR1) or time.sleep(0.2) or 'first'")
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert evaluate("'second'") == "second"


def test_threads_get_their_own_answers(evaluate):
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(evaluate, map(str, range(100)))) == list(range(100))


def test_the_fork_ends_with_its_parent():
    program = "import os, rollout.rewards.bounded as b; print(b.Bounded(os.getpid)() > 0, flush=True); os._exit(1)"
    # The fork shares the pipe, so the output ends only when it has gone too.
    assert subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE, timeout=60).stdout == b"True\n"
