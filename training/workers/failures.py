"""What a failure on a worker belongs to, and whether the run outlives it. Failures in, decisions out, and no I/O."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal

from dataflow.errors import WorkerError, WorkerLostError
from storage.errors import InputError, RunError


class WorkError(RunError):
    """One batch of episodes, or one evaluation, cannot be done. The run can go on without it."""


def belongs_to(error: WorkerError) -> Literal["run", "worker", "work"]:
    """The run if its files or weights are at fault, the worker if another might succeed, and otherwise the work."""
    if {"DamageError", "OSError", "WeightsError"} & set(error.kinds) and not out_of_memory(error):
        return "run"
    lost = isinstance(error, WorkerLostError) or "EngineDeadError" in error.kinds
    return "worker" if lost or out_of_memory(error) or ruins_process(error) else "work"


@dataclass(frozen=True)
class Decision:
    """What to do about one failure."""

    is_incident: bool
    """Whether it belongs in the run's log."""
    fatal: InputError | RunError | None = None
    """What to end with. If None, the worker is replaced and its work is done again."""


class FailurePolicy:
    """Owns the count of failures, and the first of them, which is most often the cause of the rest."""

    def __init__(self, max_restarts: int) -> None:
        self._max_restarts = max_restarts
        self._count = 0
        self._first: str | None = None
        self._lost_workers: set[str] = set()
        self._failed_work: set[tuple[Hashable, str]] = set()

    def record(self, error: WorkerError, step: int, needed: Hashable = None) -> Decision:
        """`needed` names the work that failed, if the run cannot go on without it."""
        # No restart mends the user's input or a damaged file, and the worker is not at fault.
        if is_bad_input(error):
            return Decision(is_incident=False, fatal=InputError(error.cause))
        if "DamageError" in error.kinds:
            return Decision(is_incident=False, fatal=RunError(error.cause))
        if isinstance(error, WorkerLostError):
            # A worker with two roles dies once.
            if error.worker in self._lost_workers:
                return Decision(is_incident=False)
            self._lost_workers.add(error.worker)
        self._count += 1
        self._first = self._first or f"at step {step}, {error}"
        return Decision(is_incident=True, fatal=self._reason_to_end(error, step, needed))

    def give_up(self, why: str) -> RunError:
        """The error to end with, because of `why`."""
        return RunError(f"{why}. The first failure was {self._first}" if self._first else why)

    def _reason_to_end(self, error: WorkerError, step: int, needed: Hashable) -> RunError | None:
        owner = belongs_to(error)
        if owner == "run":
            return RunError(f"at step {step}, {error.role} on {error.worker}: {error.cause}")
        if owner == "work" and needed is not None:
            if (needed, error.cause) in self._failed_work:
                return RunError(f"the same failure came back after a restart: at step {step}, {error}")
            self._failed_work.add((needed, error.cause))
        if self._count > self._max_restarts:
            return self.give_up(f"{self._count} failure(s), and cluster.max_restarts is {self._max_restarts}")
        return None


class Attempts:
    """Owns the failures of one batch of episodes, and says when they are the batch's own fault."""

    def __init__(self, max_restarts: int) -> None:
        # Workers also die by chance. But a batch that kills each one that it meets may not use up the run's restarts.
        self._left = {"work": 2, "worker": max(3, (max_restarts + 1) // 2)}
        self.failed = False

    def are_spent_by(self, error: WorkerError) -> bool:
        if (owner := belongs_to(error)) == "run":
            return False
        self._left[owner] -= 1
        self.failed = True
        return not self._left[owner]


def is_bad_input(error: WorkerError) -> bool:
    return "InputError" in error.kinds


def out_of_memory(error: WorkerError) -> bool:
    return bool({"OutOfMemoryError", "MemoryError"} & set(error.kinds)) or "allocate memory" in error.cause


def ruins_process(error: WorkerError) -> bool:
    """After a CUDA error, a process can never use its device again."""
    return "CUDA error" in error.cause and not out_of_memory(error)
