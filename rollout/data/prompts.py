"""A set of prompts, which are built one at a time."""

from collections.abc import Iterator
from dataclasses import replace

from rollout.code import Code
from rollout.data.config import DataConfig, Source
from rollout.data.copies import CopiedRows
from rollout.data.layout import RowLayout, is_header
from rollout.data.order import Indexes
from rollout.records import Prompt
from storage.errors import InputError


class Prompts(CopiedRows[RowLayout]):
    def __init__(self, sources: list[Source], config: DataConfig, code: Code, name: str | None = None) -> None:
        if not sources:
            raise InputError("there are no prompts: set data.train to a file")
        super().__init__(sources, config, code, name, RowLayout, is_header)
        if config.last_reply:
            self._digest.update(config.last_reply.encode())
        self.fingerprint: str = self._digest.hexdigest()
        """A hash of the rows, their order and the columns read from them, whatever the files' paths and formats."""
        self.columns: set[str] = {column for part in self._parts for column in part.layout.columns}
        """The columns of all sources. A prompt's row has those of its own file."""
        self.has_answers: bool = config.last_reply == "answer" or any(part.layout.answer_at for part in self._parts)
        """Whether any source has answers."""
        self.has_tools = False
        """Whether any row has tools of its own."""
        self.notes: list[str] = []
        """What to tell the user at the start."""
        if any(part.layout.tools_at for part in self._parts):
            self._survey_tools()

    def __getitem__(self, index: int) -> Prompt:
        layout, row, dataset = self._row(index)
        return replace(layout.prompt(row, dataset), images=self._images(index))

    def __iter__(self) -> Iterator[Prompt]:
        return map(self.__getitem__, range(len(self)))

    def order(self, seed: int, epoch: int) -> Indexes:
        """The `len(self)` indexes that an epoch draws. Without weights each is there once."""
        return self._order(self._sizes, seed, epoch)

    def _survey_tools(self) -> None:
        unread, first = 0, 0
        for index in range(len(self)):
            layout, row, _ = self._row(index)
            tools = layout.tools(row)
            self.has_tools |= bool(tools)
            if tools is None:
                unread, first = unread + 1, first if unread else index
        if unread:
            self.notes.append(
                f"In {unread:,} row(s), the column {self._config.tools_column!r} is not a list of tools' schemas, so "
                f"the model is not shown it. The first is {self.where(first)}."
            )
