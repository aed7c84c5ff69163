"""An append-only log of numbered manifests. Whoever creates number n has committed it.

log/NAME/00003/00000812.json    one event; 256 to a folder
log/NAME/00003.jsonl.gz         a snapshot of that folder once it is full, so that opening takes few reads

Manifests are never deleted: a gap would let a fenced writer commit into it.
"""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import suppress

from pydantic import ValidationError

from storage.events import EVENT, Event
from storage.folder import Folder

BLOCK = 256


class Log:
    """One reader or writer of the log `name`. It owns how far that one has got, and keeps no event."""

    def __init__(self, folder: Folder, name: str) -> None:
        self._folder, self._path = folder, f"log/{name}"
        self._length = 0
        self._block: list[bytes] = []

    def read(self) -> Iterator[Event]:
        """The events that this object has not yet seen."""
        # Listed first, so that whatever a live writer adds meanwhile cannot look like a gap.
        at_least = 0 if self._length else self._listed_length()
        while True:
            path = self._snapshot(self._length // BLOCK)
            if not self._block and (packed := self._folder.get(path)) is not None:
                yield from self._unpack(path, packed)
                self._length += BLOCK
                continue
            path = self._manifest(self._length)
            if (line := self._folder.get(path)) is None:
                break
            event = self._parse(path, line)
            self._advance(line)
            yield event
        if self._length < at_least:
            raise self._folder.damage(path, "it is missing, though later manifests exist")

    def append(self, event: Event) -> bool:
        """Commit `event` right after those seen. False if another writer got there first: `read` then yields it."""
        line = event.model_dump_json().encode() + b"\n"
        if not self._folder.create(self._manifest(self._length), line):
            return False
        if full := self._advance(line):
            # The event is committed, so the caller must hear so. Readers do without a snapshot that is missing.
            with suppress(OSError):
                self._folder.write(self._snapshot(self._length // BLOCK - 1), gzip.compress(b"".join(full), 1, mtime=0))
        return True

    def _advance(self, line: bytes) -> list[bytes] | None:
        """Count one more manifest, and return its block if that is now full."""
        self._length += 1
        self._block.append(line)
        if len(self._block) < BLOCK:
            return None
        full, self._block = self._block, []
        return full

    def _listed_length(self) -> int:
        for block in reversed([name for name in self._folder.names(self._path) if name.isdigit()]):
            stems = (name.removesuffix(".json") for name in self._folder.names(f"{self._path}/{block}"))
            if numbers := [int(stem) for stem in stems if stem.isdigit()]:
                return max(numbers) + 1
        return 0

    def _unpack(self, path: str, packed: bytes) -> list[Event]:
        try:
            lines = gzip.decompress(packed).splitlines()
        except (OSError, EOFError, zlib.error):
            lines = []
        if len(lines) != BLOCK:
            raise self._folder.damage(path, "delete it; it is only a copy of the manifests beside it")
        return [self._parse(path, line) for line in lines]

    def _parse(self, path: str, line: bytes) -> Event:
        try:
            return EVENT.validate_json(line)
        except ValidationError as error:
            raise self._folder.damage(path, error.errors()[0]["msg"]) from None

    def _manifest(self, number: int) -> str:
        return f"{self._path}/{number // BLOCK:05}/{number:08}.json"

    def _snapshot(self, block: int) -> str:
        return f"{self._path}/{block:05}.jsonl.gz"
