"""A guarded child, and all that it has started, ends with its parent."""

import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import psutil
import pytest

from dataflow.guarded import GuardedProcess
from tests.programs import gone
from tests.runs import until

PARENT = """
import os, signal, sys, time
from dataflow.guarded import GuardedProcess
signal.signal(signal.SIGINT, lambda *_: None)
child = GuardedProcess([sys.executable, "-uc", {child!r}], **{options!r})
{then}
time.sleep(60)
"""
# The child ignores every polite request to end, and starts a process that does so too.
CHILD = """
import os, signal, subprocess, time
for number in (signal.SIGHUP, signal.SIGTERM):
    signal.signal(number, signal.SIG_IGN)
print(os.getpid(), subprocess.Popen(["sleep", "60"]).pid)
"""
WAITS = "time.sleep(60)"


@pytest.fixture
def family():
    """Starts a parent, and gives it with its child, its grandchild and its child's guard."""

    def kill(process):
        with suppress(psutil.NoSuchProcess):
            process.kill()

    def family(child=WAITS, then="", **options):
        script = PARENT.format(child=CHILD + child, options=options, then=then)
        parent = stack.enter_context(
            psutil.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, process_group=0)
        )
        stack.callback(kill, parent)
        child, grandchild = (psutil.Process(int(pid)) for pid in parent.stdout.readline().split())
        members = child, grandchild, psutil.Process(os.getpgid(child.pid))
        for member in members:
            stack.callback(kill, member)
        return parent, *members

    with ExitStack() as stack:
        yield family


@pytest.mark.parametrize("child", [WAITS, "9**9**9**9"], ids=["waiting", "holding its GIL"])
def test_a_killed_parent_takes_the_group_and_its_scratch_folder_along(family, tmp_path, child):
    (scratch := tmp_path / "a 'b' $c").mkdir()
    (scratch / "socket").touch()
    parent, *members = family(child, scratch=str(scratch))
    parent.kill()
    until(lambda: all(map(gone, members)), 10)
    assert list(tmp_path.iterdir()) == []


def test_a_stopped_child_dies_too(family):
    parent, child, *others = family()
    child.suspend()
    until(lambda: child.status() == psutil.STATUS_STOPPED, 10)
    parent.kill()
    until(lambda: all(map(gone, [child, *others])), 10)


def test_a_fork_of_the_parent_keeps_nothing_alive(family):
    parent, *members = family(then="os.fork()")
    (fork,) = until(lambda: set(parent.children()) - set(members), 10)
    try:
        parent.kill()
        until(lambda: all(map(gone, members)), 10)
        assert not gone(fork)
    finally:
        fork.kill()


def test_grace_is_given_and_then_ends(family):
    parent, *members = family(grace=1)
    killed = time.monotonic()
    parent.kill()
    until(lambda: any(map(gone, members)), 10)
    assert time.monotonic() - killed >= 1
    until(lambda: all(map(gone, members)), 10)


def test_neither_ctrl_c_nor_a_signal_to_the_group_ends_the_guard(family):
    parent, *members = family()
    os.killpg(parent.pid, signal.SIGINT)
    os.killpg(members[-1].pid, signal.SIGTERM)
    time.sleep(0.2)
    assert not any(map(gone, members))
    parent.kill()
    until(lambda: all(map(gone, members)), 10)


@pytest.mark.parametrize(("last", "status"), [("raise SystemExit(7)", 7), (WAITS, -signal.SIGKILL)])
def test_ending_it_gives_no_grace_and_leaves_nothing(tmp_path, last, status):
    (scratch := tmp_path / "scratch").mkdir()
    before = set(psutil.Process().children())
    command = [sys.executable, "-uc", CHILD + last]
    with GuardedProcess(command, grace=60, scratch=str(scratch), stdout=subprocess.PIPE) as process:
        grandchild = psutil.Process(int(process.stdout.readline().split()[1]))
        if status > 0:
            process.wait()
        assert [process.end(), process.end()] == [status, status]
    until(lambda: gone(grandchild), 10)
    assert set(psutil.Process().children()) <= before
    assert not scratch.exists()


def test_a_program_that_cannot_start_leaves_no_guard(tmp_path):
    before = set(psutil.Process().children())
    with pytest.raises(FileNotFoundError):
        GuardedProcess([str(tmp_path / "absent")])
    assert set(psutil.Process().children()) <= before
