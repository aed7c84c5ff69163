"""The rows of some sources: checked whole at the start, kept on disk, and read one at a time."""

import hashlib
import json
import operator
import os
import tempfile
import weakref
from array import array
from bisect import bisect_right
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Generic, Protocol, Self, TypeVar

from rollout.code import Code
from rollout.data.config import DataConfig, Source
from rollout.data.formats import BadRow, Row, encode
from rollout.data.order import Indexes, plain_order, weighted_order
from rollout.data.pictures import Pictures
from rollout.data.sources import Table, default_names, reading, tables
from storage.errors import InputError
from storage.images import Image


class Layout(Protocol):
    """What one table's columns mean. It is made from the first row, and raises ValueError for a bad one."""

    @property
    def identity(self) -> object:
        """Which columns it reads, as JSON values."""

    def check(self, row: Row) -> None: ...

    def finished(self) -> Self:
        """Every row has been checked."""


L = TypeVar("L", bound=Layout)


@dataclass(frozen=True)
class _Part(Generic[L]):
    """The rows of one table."""

    start: int
    label: str
    unit: str
    layout: L
    name: str | None
    default_name: str


class CopiedRows(Generic[L]):
    """The rows of `sources`, end to end. `name` marks an evaluation set, and is the dataset of all its rows.

    Rows are copied as JSON to a nameless temporary file. So memory holds eight bytes a row, and a source that is
    edited during a run does not change it. The object stays in its process: send workers what it gives.
    """

    def __init__(
        self,
        sources: list[Source],
        config: DataConfig,
        code: Code,
        name: str | None,
        layout: Callable[[Row, Source, DataConfig], L],
        is_header: Callable[..., bool],
    ) -> None:
        self._config, self._new_layout = config, layout
        self._weights = [source.weight for source in sources]
        self._file = tempfile.TemporaryFile(buffering=2**20)  # noqa: SIM115 (it lives as long as this object)
        weakref.finalize(self, self._file.close)
        self._offsets = array("q", [0])
        self._parts: list[_Part[L]] = []
        self._sizes: list[int] = []
        self._digest, self._pictures = hashlib.sha256(), Pictures(config.image_column)
        for source, default_name in zip(sources, default_names(sources), strict=True):
            with reading(source.path):
                found = tables(source, code, name is not None, partial(is_header, source=source, config=config))
            self._add(source, found, name, default_name)
        self._file.flush()

    def __len__(self) -> int:
        return len(self._offsets) - 1

    @property
    def has_images(self) -> bool:
        return len(self._pictures) > 0

    def where(self, index: int) -> str:
        """The file and the line or row that `index` came from."""
        part, number, _ = self._stored(index)
        return f"{part.label}, {part.unit} {int(number)}"

    def _order(self, sizes: list[int], seed: int, epoch: int) -> Indexes:
        key = seed if self._config.shuffle else None
        if not any(self._weights):
            return plain_order(sum(sizes), key, epoch)
        return weighted_order(sizes, [weight or 1.0 for weight in self._weights], key, epoch)

    def _row(self, index: int) -> tuple[L, Row, str]:
        """A row, with its layout and its dataset."""
        part, _, text = self._stored(index)
        row = json.loads(text)
        return part.layout, row, part.name or str(row.get("data_source") or part.default_name)

    def _images(self, index: int) -> tuple[Image, ...]:
        return self._pictures.of(self._stored(index)[2].decode()) if self.has_images else ()

    def _stored(self, index: int) -> tuple[_Part[L], bytes, bytes]:
        index = range(len(self))[index]
        start, end = self._offsets[index : index + 2]
        number, _, text = os.pread(self._file.fileno(), end - start, start).partition(b" ")
        return self._parts[bisect_right(self._parts, index, key=operator.attrgetter("start")) - 1], number, text

    def _add(self, source: Source, found: list[Table], name: str | None, default_name: str) -> None:
        first = len(self)
        for table in found:
            start = len(self)
            if layout := self._copy(table, source, source.limit and source.limit - (start - first)):
                self._parts.append(_Part(start, table.label, table.unit, layout, name or source.name, default_name))
                self._digest.update(json.dumps(layout.identity).encode())
        if len(self) == first:
            raise InputError(f"{source.path} has no rows")
        self._sizes.append(len(self) - first)

    def _copy(self, table: Table, source: Source, limit: int | None) -> L | None:
        """Check and keep the rows of `table`. With no rows it has no layout."""
        layout = None
        with reading(table.label, table.unit), closing(table.rows):
            for number, row in islice(table.rows, limit):
                try:
                    text = encode(row := self._pictures.take(row, table.folder))
                    layout = layout or self._new_layout(row, source, self._config)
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
