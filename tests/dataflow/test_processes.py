"""Worker processes that are started before their scheduler."""

import os
import sys

import psutil

from dataflow.cluster import Cluster
from dataflow.placement import Spec
from dataflow.processes import start_early
from tests.programs import worker_processes
from tests.runs import until

SPEC = Spec("early")


def ask_the_worker(function):
    with Cluster.local([SPEC], "process tests", 60, None) as cluster:
        (worker,) = until(lambda: cluster.workers().result(), 60)
        return worker.pid, cluster.apply(worker, "ask", function).result()


def early_pids():
    return [child.pid for child in worker_processes(psutil.Process()) if child.cmdline()[-1] == SPEC.name]


def test_a_cluster_takes_an_early_process_with_what_it_could_import():
    with start_early({SPEC: ["absent_module", "colorsys"]}):
        (early,) = until(early_pids, 10)
        assert ask_the_worker(lambda: "colorsys" in sys.modules) == (early, True)


def test_a_variable_that_is_set_in_the_meantime_reaches_the_worker(monkeypatch):
    with start_early({SPEC: []}):
        (early,) = until(early_pids, 10)
        monkeypatch.setenv("SET_BY_A_USERS_FILE", "yes")
        pid, value = ask_the_worker(lambda: os.getenv("SET_BY_A_USERS_FILE"))
        assert (pid != early, value, early_pids()) == (True, "yes", [])


def test_an_early_process_that_nobody_takes_ends_with_the_block():
    before = set(psutil.Process().children())
    with start_early({SPEC: []}):
        until(early_pids, 10)
    assert set(psutil.Process().children()) <= before
