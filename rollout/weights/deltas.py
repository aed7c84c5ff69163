"""A rank's rows of the weights as one file: how they differ, bit for bit, from what the reader has already.

    blob blob ... index, as JSON | its size | its checksum

In a delta the reader has the version before. In a full copy it has only the starting model, so it needs no other file.
A piece's blob lists the changed weights: the gaps between their positions, and the XOR of their bits. Each is split
into byte planes, most of which are zeros, and compressed. If many have changed, the blob is the piece itself.
"""

import json
import struct
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numcodecs import Zstd
from safetensors import safe_open
from torch import Tensor

from storage import disk
from storage.folder import Folder

PIECE_WEIGHTS = 1 << 23
# With more changed than this, a list of them saves little and costs much time.
SPARSE_SHARE = 0.25
_END = struct.Struct("<QI")
_GAP = np.dtype("<u4")
_ZSTD = Zstd(level=1)


class MismatchError(Exception):
    """A file, or the weights that it has led to, are not what the trainer wrote."""


class Piece(NamedTuple):
    """Consecutive weights of a flattened tensor."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    start: int
    length: int


class Entry(NamedTuple):
    """A piece in a file."""

    piece: Piece
    checksum: int
    """Of its new bits."""
    sparse: bool
    offset: int
    size: int
    blob_checksum: int


def bits(tensor: Tensor) -> np.ndarray:
    """A CPU tensor as flat unsigned integers, which tell 0 from -0, and a NaN from no other."""
    return tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().view(f"<u{tensor.itemsize}")


def pieces(name: str, shape: tuple[int, ...], first: int, rows: Tensor) -> Iterator[tuple[Piece, np.ndarray]]:
    """Copies in host memory of a tensor's `rows`, from the row `first` on."""
    start, dtype = first * rows[:1].numel(), str(rows.dtype).removeprefix("torch.")
    for values in rows.detach().reshape(-1).split(PIECE_WEIGHTS):
        yield Piece(name, shape, dtype, start, len(values)), bits(values.to("cpu", copy=True))
        start += len(values)


def starting_bits(homes: Mapping[str, Path], piece: Piece) -> np.ndarray | None:
    """A piece of the starting model, whose tensors are in `homes`, if it has one of that name and shape."""
    if piece.name not in homes:
        return None
    with safe_open(homes[piece.name], "pt") as tensors:
        whole = tensors.get_tensor(piece.name)
    if whole.shape != piece.shape:
        return None
    return bits(whole.reshape(-1)[piece.start : piece.start + piece.length].to(getattr(torch, piece.dtype)))


class Writer:
    """Owns one staged file, which is whole after `finish`."""

    def __init__(self, folder: Folder, staged: Path) -> None:
        self._folder, self._staged = folder, staged
        self._entries: list[Entry] = []
        self._size = 0

    def add(self, piece: Piece, new: np.ndarray, old: np.ndarray | None) -> None:
        changes = None if old is None else _changes(new, old)
        checksum = zlib.crc32(new.data)
        blob = new.data.cast("B") if changes is None else changes
        own = checksum if changes is None else zlib.crc32(changes)
        self._entries.append(Entry(piece, checksum, changes is not None, self._size, len(blob), own))
        self._append(blob)

    def finish(self) -> int:
        """Returns the file's size."""
        index = _ZSTD.encode(json.dumps(self._entries).encode())
        self._append(index + _END.pack(len(index), zlib.crc32(index)))
        return self._size

    def _append(self, data: bytes | memoryview) -> None:
        self._folder.retrying(disk.write_at, self._staged, self._size, data)
        self._size += len(data)


class Reader:
    """Owns the index of the file at `path` in `folder`, which it reads from a `local` copy."""

    def __init__(self, folder: Folder, path: str, local: str) -> None:
        self._folder, self.path, self._local = folder, path, local
        end = folder.retrying(Path(local).stat).st_size - _END.size
        size, checksum = _END.unpack(self._read(end, _END.size)) if end > 0 else (0, 0)
        if not 0 < size <= end:
            raise MismatchError(f"{path} is damaged: it has no index")
        index = json.loads(_ZSTD.decode(self._checked(end - size, size, checksum)))
        self.entries = [Entry(Piece(name, tuple(shape), *rest), *entry) for (name, shape, *rest), *entry in index]

    def apply(self, entry: Entry, held: np.ndarray) -> None:
        """Turn the bits that are `held` of a piece into its new ones."""
        if not entry.size:
            return
        blob = self._checked(entry.offset, entry.size, entry.blob_checksum)
        if not entry.sparse:
            held[:] = np.frombuffer(blob, held.dtype)
            return
        planes = np.frombuffer(_ZSTD.decode(blob), np.uint8).reshape(_GAP.itemsize + held.itemsize, -1)
        positions = _joined(planes[: _GAP.itemsize], _GAP).cumsum(dtype=np.int64)
        held[positions] ^= _joined(planes[_GAP.itemsize :], held.dtype)

    def _checked(self, offset: int, size: int, checksum: int) -> bytes:
        if zlib.crc32(data := self._read(offset, size)) != checksum:
            raise MismatchError(f"{self.path} is damaged: its checksum is not the one that was written")
        return data

    def _read(self, offset: int, size: int) -> bytes:
        return self._folder.retrying(disk.read_at, Path(self._local), offset, size)


def _changes(new: np.ndarray, old: np.ndarray) -> bytes | None:
    """None if there are too many."""
    changed = new != old
    if np.count_nonzero(changed) > SPARSE_SHARE * len(new):
        return None
    if not len(positions := np.flatnonzero(changed)):
        return b""
    gaps = np.diff(positions, prepend=0).astype(_GAP)
    return _ZSTD.encode(_planes(gaps) + _planes(new[positions] ^ old[positions]))


def _planes(values: np.ndarray) -> bytes:
    return values.view(np.uint8).reshape(-1, values.itemsize).T.tobytes()


def _joined(planes: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return np.ascontiguousarray(planes.T).view(dtype)[:, 0]
