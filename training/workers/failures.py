"""Whether a run outlives a worker's failure. A pure state machine: failures in, decisions out."""

from dataclasses import dataclass

from dataflow.errors import WorkerError, WorkerLostError
from storage.errors import InputError, RunError

HOW_TO_RESUME = "Nothing committed is lost: mend the cause, then run the same command to resume."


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
        self._last_exception: tuple[int, str] | None = None

    def record(self, error: WorkerError, step: int) -> Decision:
        # No restart mends the user's input or a damaged file, and the worker is not at fault.
        if "InputError" in error.kinds:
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
        return Decision(is_incident=True, fatal=self._reason_to_end(error, step))

    def give_up(self, why: str) -> RunError:
        """The error to end with, because of `why`."""
        return RunError(f"{why}. The first failure was {self._first}" if self._first else why)

    def _reason_to_end(self, error: WorkerError, step: int) -> RunError | None:
        if "OSError" in error.kinds:
            return RunError(f"at step {step}, {error.role} on {error.worker}: {error.cause}\n{HOW_TO_RESUME}")
        # Another worker, or a smaller micro-batch, may succeed. The same code on the same rows will not.
        if not isinstance(error, WorkerLostError) and not out_of_memory(error):
            if self._last_exception == (step, error.cause):
                return self.give_up("the same failure came back after a restart")
            self._last_exception = (step, error.cause)
        if self._count > self._max_restarts:
            return self.give_up(f"{self._count} failure(s), and cluster.max_restarts is {self._max_restarts}")
        return None


def out_of_memory(error: WorkerError) -> bool:
    return bool({"OutOfMemoryError", "MemoryError"} & set(error.kinds)) or "allocate memory" in error.cause


def ruins_process(error: WorkerError) -> bool:
    """After a CUDA error, a process can never use its device again."""
    return "CUDA error" in error.cause and not out_of_memory(error)
