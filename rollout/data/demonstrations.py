"""A set of conversations to imitate, of which a few may be held out."""

from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

import numpy as np

from rollout.code import Code
from rollout.data.cells import key_path
from rollout.data.config import DataConfig, Source
from rollout.data.conversations import ConversationLayout, is_header
from rollout.data.copies import CopiedRows
from rollout.data.formats import Row
from rollout.data.layout import ANSWER_COLUMNS
from rollout.data.order import Indexes, plain_order
from rollout.data.pictures import Pictures
from rollout.data.sources import reading, tables
from rollout.records import Demonstration
from storage.errors import InputError

MOST_HELD_OUT = 256


class Demonstrations(CopiedRows[ConversationLayout]):
    def __init__(
        self, sources: list[Source], config: DataConfig, code: Code, name: str | None = None, holdout: float = 0
    ) -> None:
        """The share `holdout` of each source is kept from training. Which rows does not depend on the run's seed."""
        super().__init__(sources, config, code, name, ConversationLayout, is_header)
        share, held, kept = min(holdout, MOST_HELD_OUT / len(self)), [], []
        for start, size in zip(np.cumsum([0, *self._sizes]), self._sizes, strict=False):
            count, shuffled = int(share * size + 1e-9), start + plain_order(size, 0, 0)
            held.append(np.sort(shuffled[:count]))
            kept.append(np.sort(shuffled[count:]))
        self.held_out: list[int] = np.concatenate(held).tolist()
        self._kept, self._kept_sizes = np.concatenate(kept), list(map(len, kept))
        self.epoch_size = len(self._kept)
        self._digest.update(str(self.held_out).encode())
        self.fingerprint: str = self._digest.hexdigest()

    def __getitem__(self, index: int) -> Demonstration:
        layout, row, dataset = self._row(index)
        found = layout.demonstration(row, dataset)
        return replace(found, prompt=replace(found.prompt, images=self._images(index)))

    def order(self, seed: int, epoch: int) -> Indexes:
        """The `epoch_size` indexes that an epoch trains on."""
        return self._kept[self._order(self._kept_sizes, seed, epoch)]


def has_completions(source: Source, config: DataConfig, code: Code) -> bool:
    """Whether the first row of a training source has a finished reply that no setting puts to another use."""
    found = _first(source, config, code, is_eval=False)
    return bool(found and found[0].has_completion(found[1]))


def holds_conversations(source: Source, config: DataConfig, code: Code) -> bool:
    """The same for a held-out source, which must also have no answer to score against."""
    found = _first(source, config, code, is_eval=True)
    return bool(found and found[0].has_completion(found[1]) and not key_path(ANSWER_COLUMNS, found[1]))


def _first(source: Source, config: DataConfig, code: Code, is_eval: bool) -> tuple[ConversationLayout, Row] | None:
    # Whoever then reads the source says what is wrong with it.
    with suppress(InputError), reading(source.path):
        for table in tables(source, code, is_eval, partial(is_header, source=source, config=config)):
            with closing(table.rows):
                for _, row in table.rows:
                    row = Pictures(config.image_column).take(row, table.folder)
                    return ConversationLayout(row, source, config), row
    return None
