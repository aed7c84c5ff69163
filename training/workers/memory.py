"""What the trainer gives up when a step runs out of memory: first large micro-batches, and then its longest rows."""

from collections.abc import Sequence

import numpy as np

from storage import tables
from storage.errors import RunError
from storage.folder import File, Folder
from training.inputs import Inputs

ADVICE = "lower rollout.max_new_tokens or data.max_prompt_tokens, or set train.cpu_offload or more train.workers"


class RowsTooLongError(RunError):
    """A step can be trained only without its rows of over `limit` tokens."""

    def __init__(self, longest: int, limit: int) -> None:
        super().__init__(f"a row of {longest} tokens does not fit in the trainer's memory")
        self.limit = limit


class MemoryLimits:
    """Owns the ceiling on micro-batches. It only ever falls, and lasts as long as the driver."""

    def __init__(self) -> None:
        self._ceiling: int | None = None
        self._failures = 0

    def allow(self, tokens: int) -> int:
        """The size of micro-batch to use, where `tokens` is asked for."""
        return min(tokens, self._ceiling or tokens)

    def shrink(self, tokens: int, lengths: Sequence[int]) -> int | None:
        """Micro-batches of `tokens` did not fit, for rows of `lengths`. Returns a smaller size, if one could help."""
        if tokens <= max(lengths, default=tokens):
            # The longest row is a micro-batch of its own already, and the largest.
            return None
        tokens //= 2
        while tokens >= sum(lengths):
            tokens //= 2
        self._ceiling = max(1, tokens)
        return self._ceiling

    def blame_longest(self, lengths: Sequence[int]) -> None:
        """Raise RowsTooLongError, unless this is the step's first such failure: memory may have been short by chance.

        Each try costs a restart. So rows that are nearly as long go too, and if that is not enough the limit halves.
        """
        self._failures += 1
        if lengths and self._failures > 1:
            raise RowsTooLongError(max(lengths), int(max(lengths) * (7 / 8 if self._failures == 2 else 1 / 2)))

    def fitted(self) -> None:
        self._failures = 0


def row_to_try(inputs: Inputs, micro_batch_tokens: int, on_gpu: bool) -> int:
    """The length of the row that the trainer tries at the start, or 0.

    On a CPU that can take longer than a step, so it is done only where a reply may outgrow a micro-batch.
    """
    long = on_gpu or inputs.config.rollout.max_new_tokens > micro_batch_tokens
    shown = max((found.longest for found in inputs.surveys.values()), default=0) * on_gpu
    return max(shown, inputs.longest_row if long and inputs.prompts else 0)


def does_not_fit(length: int) -> str:
    return (
        f"The settings allow a row of {length:,} tokens, and the trainer has no memory for one. Rows that do not fit "
        f"will be left out. To train them, {ADVICE}. `rollbook check` says what would fit."
    )


def trained_lengths(folder: Folder, rows: Sequence[tuple[File, int]]) -> list[int]:
    """How many tokens of each row the trainer computes: those before its last sampled one."""
    masks = tables.take(folder, rows, ["loss_mask"])["loss_mask"].to_numpy()
    return [int(np.flatnonzero(mask)[-1]) for mask in masks]
