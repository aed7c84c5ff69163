"""A set of prompts: checked whole at the start, kept on disk, and built one at a time."""

import hashlib
import json
import operator
import os
import tempfile
import weakref
from array import array
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice

from rollout.code import Code
from rollout.data.config import DataConfig, Source
from rollout.data.formats import BadRow, encode
from rollout.data.layout import RowLayout, is_header
from rollout.data.order import Indexes, plain_order, weighted_order
from rollout.data.sources import Table, default_names, reading, tables
from rollout.records import Prompt
from storage.errors import InputError


@dataclass(frozen=True)
class _Part:
    """The rows of one table."""

    start: int
    label: str
    unit: str
    layout: RowLayout
    name: str | None
    default_name: str


class Prompts:
    """The rows of `sources`, end to end. `name` marks an evaluation set, and is the dataset of all its prompts.

    Rows are copied as JSON to a nameless temporary file. So memory holds eight bytes a row, and a source that is
    edited during a run does not change it. The object stays in its process: send workers the prompts it gives.
    """

    def __init__(self, sources: list[Source], config: DataConfig, code: Code, name: str | None = None) -> None:
        if not sources:
            raise InputError("there are no prompts: set data.train to a file")
        self._config = config
        self._weights = [source.weight for source in sources]
        self._file = tempfile.TemporaryFile(buffering=2**20)  # noqa: SIM115 (it lives as long as this object)
        weakref.finalize(self, self._file.close)
        self._offsets = array("q", [0])
        self._parts: list[_Part] = []
        self._sizes: list[int] = []
        self._digest = hashlib.sha256()
        for source, default_name in zip(sources, default_names(sources), strict=True):
            self._add(source, code, name, default_name)
        self._file.flush()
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

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Prompt:
        part, _, text = self._stored(index)
        row = json.loads(text)
        return part.layout.prompt(row, part.name or str(row.get("data_source") or part.default_name))

    def where(self, index: int) -> str:
        """The file and the line or row that a prompt came from."""
        part, number, _ = self._stored(index)
        return f"{part.label}, {part.unit} {int(number)}"

    def __iter__(self) -> Iterator[Prompt]:
        return map(self.__getitem__, range(len(self)))

    def order(self, seed: int, epoch: int) -> Indexes:
        """The `len(self)` indexes that an epoch draws. Without weights each is there once."""
        key = seed if self._config.shuffle else None
        if not any(self._weights):
            return plain_order(len(self), key, epoch)
        return weighted_order(self._sizes, [weight or 1.0 for weight in self._weights], key, epoch)

    def _stored(self, index: int) -> tuple[_Part, bytes, bytes]:
        index = range(len(self))[index]
        start, end = self._offsets[index : index + 2]
        number, _, text = os.pread(self._file.fileno(), end - start, start).partition(b" ")
        return self._parts[bisect_right(self._parts, index, key=operator.attrgetter("start")) - 1], number, text

    def _survey_tools(self) -> None:
        unread, first = 0, 0
        for index in range(len(self)):
            part, _, text = self._stored(index)
            tools = part.layout.tools(json.loads(text))
            self.has_tools |= bool(tools)
            if tools is None:
                unread, first = unread + 1, first if unread else index
        if unread:
            self.notes.append(
                f"In {unread:,} row(s), the column {self._config.tools_column!r} is not a list of tools' schemas, so "
                f"the model is not shown it. The first is {self.where(first)}."
            )

    def _add(self, source: Source, code: Code, name: str | None, default_name: str) -> None:
        first = len(self)
        with reading(source.path):
            found = tables(source, code, name is not None, partial(is_header, source=source, config=self._config))
        for table in found:
            start = len(self)
            if layout := self._copy(table, source, source.limit and source.limit - (start - first)):
                self._parts.append(_Part(start, table.label, table.unit, layout, name or source.name, default_name))
                self._digest.update(json.dumps([layout.prompt_at, layout.answer_at]).encode())
        if len(self) == first:
            raise InputError(f"{source.path} has no rows")
        self._sizes.append(len(self) - first)

    def _copy(self, table: Table, source: Source, limit: int | None) -> RowLayout | None:
        """Check and keep the rows of `table`. With no rows it has no layout."""
        layout = None
        with reading(table.label, table.unit), closing(table.rows):
            for number, row in islice(table.rows, limit):
                try:
                    text = encode(row)
                    layout = layout or RowLayout(row, source, self._config)
                    layout.check(row)
                except ValueError as error:
                    raise BadRow(number, error) from None
                self._digest.update(text)
                self._offsets.append(self._offsets[-1] + self._file.write(b"%d %b" % (number, text)))
        # Dask and Spark write Parquet files for empty partitions. An empty text file is a failed export.
        if layout is None and limit != 0 and table.unit == "line":
            raise InputError(f"{table.label} has no rows")
        try:
            return layout and layout.finished()
        except ValueError as error:
            raise InputError(f"{table.label}: {error}") from None
