"""Writes a safetensors file a tensor at a time. The library's own writer wants them all in host memory at once."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from storage import disk

TYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
# How much of a tensor leaves its device at once.
PIECE_BYTES = 1 << 26


class TensorFile:
    """Owns the layout of one file. Each call may be repeated after a failure."""

    def __init__(self, path: Path, like: Mapping[str, Tensor]) -> None:
        """`like` gives each tensor's shape and type, and may be on the meta device."""
        self.path, self._starts = path, dict[str, int]()
        header: dict[str, object] = {"__metadata__": {"format": "pt"}}
        end = 0
        # Wide types first, so that every tensor is aligned.
        for name, tensor in sorted(like.items(), key=lambda item: (-item[1].itemsize, item[0])):
            self._starts[name], end = end, end + tensor.nbytes
            offsets = [self._starts[name], end]
            header[name] = {"dtype": TYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self._header, self._size = len(text).to_bytes(8, "little") + text, end

    def create(self) -> None:
        disk.write_at(self.path, 0, self._header)
        os.truncate(self.path, len(self._header) + self._size)

    def is_intact(self) -> bool:
        """Whether the file that is there has this layout."""
        size = len(self._header) + self._size
        return self.path.stat().st_size == size and disk.read_at(self.path, 0, len(self._header)) == self._header

    def offset(self, name: str) -> int:
        """Where in the file a tensor begins."""
        return len(self._header) + self._starts[name]

    def write(self, name: str, rows: Tensor, first: int = 0) -> None:
        """Write a tensor, or some of its `rows` from the row `first` on."""
        start = len(self._header) + self._starts[name] + (first and first * rows[:1].nbytes)
        for piece in rows.detach().reshape(-1).split(PIECE_BYTES // rows.itemsize):
            disk.write_at(self.path, start, piece.cpu().contiguous().view(torch.uint8).numpy().data)
            start += piece.nbytes
