"""How a cluster fails."""


class ClusterError(ValueError):
    """The cluster cannot be reached, or cannot hold what was asked of it."""


class SchedulerLostError(RuntimeError):
    """The scheduler has stopped answering."""


class WorkerError(RuntimeError):
    """A call failed on one member of a worker group."""

    def __init__(
        self, role: str, rank: int, worker: str, cause: str, traceback: str = "", kinds: tuple[str, ...] = ()
    ) -> None:
        super().__init__(f"{role} rank {rank} on {worker}: {cause}\n{traceback}".rstrip())
        self.role, self.rank, self.worker, self.cause, self.traceback = role, rank, worker, cause, traceback
        self.kinds = kinds
        """The names of the exception's class and of its bases. The exception itself might not unpickle here."""


class WorkerLostError(WorkerError):
    """The member's worker died, or was given up for dead."""
