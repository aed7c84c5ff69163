"""Keeps rows that the trainer's memory cannot hold out of the plans."""

from collections.abc import Sequence

from storage.errors import RunError
from storage.folder import Folder
from storage.ledger import Verdict
from training.workers.memory import ADVICE, trained_lengths

EMPTIED_STEPS = 3


class LongRows:
    """Owns the limit on a row's length. There is none until a row has not fitted, so each driver tries afresh."""

    def __init__(self) -> None:
        self.limit: int | None = None
        self._emptied: set[int] = set()

    def leave_out(self, folder: Folder, step: int, verdicts: Sequence[Verdict]) -> str | None:
        """Mark the rows over the limit in `verdicts`, and return a warning if there are any.

        A run that has nothing else to train for a few steps on end stops.
        """
        if self.limit is None:
            return None
        rows = [(verdict, row) for verdict in verdicts for row in verdict.group.rows if verdict.in_plan(row)]
        lengths = trained_lengths(folder, [(row.file, row.index) for _, row in rows])
        over = [pair for pair, length in zip(rows, lengths, strict=True) if length > self.limit]
        for verdict, row in over:
            verdict.too_long.add(row.index)
        if not over:
            return None
        fact = f"rows of over {self.limit} tokens do not fit in the trainer's memory"
        if len(over) == len(rows):
            self._emptied.add(step)
            if self._emptied.issuperset(range(step - EMPTIED_STEPS + 1, step)):
                raise RunError(f"step {step} has nothing to train, because {fact}: {ADVICE}")
        return f"step {step}: {len(over)} of {len(rows)} rows are left out, because {fact}. To train them, {ADVICE}."
