"""The failure policy's decisions, with no cluster."""

import pytest

from dataflow.errors import WorkerError, WorkerLostError
from storage.errors import InputError, RunError
from training.workers.failures import Attempts, Decision, FailurePolicy, belongs_to, ruins_process

RESTART = Decision(is_incident=True)


def raised(cause, *kinds):
    return WorkerError("trainer", 0, "worker-0", cause, kinds=(*kinds, "Exception"))


def lost(worker, role="generator"):
    return WorkerLostError(role, 0, worker, "its worker has died")


@pytest.mark.parametrize("max_restarts", [0, 1, 3])
def test_one_failure_more_than_max_restarts_ends_the_run_with_the_first(max_restarts):
    policy = FailurePolicy(max_restarts)
    *survived, last = [policy.record(lost(f"worker-{n}"), step=n + 5) for n in range(max_restarts + 1)]
    assert survived == [RESTART] * max_restarts
    assert (last.is_incident, type(last.fatal)) == (True, RunError)
    assert str(last.fatal) == (
        f"{max_restarts + 1} failure(s), and cluster.max_restarts is {max_restarts}. "
        "The first failure was at step 5, generator rank 0 on worker-0: its worker has died"
    )


def test_a_worker_with_two_roles_dies_once():
    policy = FailurePolicy(max_restarts=2)
    assert policy.record(lost("shared", "generator"), 1) == RESTART
    assert policy.record(lost("shared", "trainer"), 1) == Decision(is_incident=False)
    assert policy.record(lost("other"), 1) == RESTART


def test_one_exception_twice_in_work_that_is_needed_ends_the_run():
    policy = FailurePolicy(max_restarts=10)
    for cause, step in (("a bug", 1), ("a bug", 2), ("another bug", 2)):
        assert policy.record(raised(cause), step, needed=step) == RESTART
    assert policy.record(lost("worker-1"), 2, needed=2) == RESTART
    assert [policy.record(raised("another bug"), 2) for _ in range(2)] == [RESTART] * 2
    fatal = policy.record(raised("another bug"), 2, needed=2).fatal
    assert str(fatal).startswith("the same failure came back after a restart: at step 2, trainer rank 0 on worker-0")


@pytest.mark.parametrize(
    ("error", "owner"),
    [
        (raised("No space left on device", "OSError"), "run"),
        (raised("a file is torn", "DamageError"), "run"),
        (lost("worker-0"), "worker"),
        (raised("vLLM's process has ended", "EngineDeadError"), "worker"),
        (raised("Cannot allocate memory", "OSError"), "worker"),
        (raised("CUDA error: unspecified launch failure"), "worker"),
        (raised("token id 9 is out of range", "ValueError"), "work"),
    ],
)
def test_what_a_failure_belongs_to(error, owner):
    assert belongs_to(error) == owner


@pytest.mark.parametrize(
    ("error", "max_restarts", "tries"), [(raised("a bug"), 1000, 2), (lost("w"), 10, 5), (lost("w"), 2, 3)]
)
def test_a_batch_is_given_up_after_two_exceptions_or_half_the_restarts(error, max_restarts, tries):
    attempts = Attempts(max_restarts)
    assert [attempts.are_spent_by(error) for _ in range(tries)] == [False] * (tries - 1) + [True]


@pytest.mark.parametrize(
    "error",
    [raised("CUDA out of memory", "OutOfMemoryError"), raised("", "MemoryError"), raised("can't allocate memory")],
)
def test_running_out_of_memory_may_repeat_while_restarts_last(error):
    policy = FailurePolicy(max_restarts=3)
    assert [policy.record(error, 1, needed=1) for _ in range(3)] == [RESTART] * 3
    assert "cluster.max_restarts is 3" in str(policy.record(error, 1).fatal)


@pytest.mark.parametrize(("kind", "ends_with"), [("InputError", InputError), ("DamageError", RunError)])
def test_bad_input_and_damage_end_the_run_at_once_and_blame_no_worker(kind, ends_with):
    policy = FailurePolicy(max_restarts=10)
    decision = policy.record(raised("my.py is wrong", kind), 1)
    assert (decision.is_incident, type(decision.fatal), str(decision.fatal)) == (False, ends_with, "my.py is wrong")
    assert str(policy.give_up("no worker is left")) == "no worker is left"


def test_a_failing_store_ends_the_run_at_once():
    decision = FailurePolicy(max_restarts=10).record(raised("No space left on device", "OSError"), 7)
    assert decision.is_incident
    assert str(decision.fatal) == "at step 7, trainer on worker-0: No space left on device"


def test_only_a_cuda_error_that_is_not_about_memory_costs_the_process():
    assert ruins_process(raised("CUDA error: an illegal memory access was encountered"))
    assert not ruins_process(raised("CUDA error: out of memory", "OutOfMemoryError"))
    assert not ruins_process(raised("a bug"))
