"""Empties a device of tensors for a while, and leaves every reference to them as it is."""

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage


class Offloaded:
    """Owns host copies of storages that it has shrunk to nothing. FSDP's views of them are whole again on `restore`."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._copies: list[tuple[UntypedStorage, UntypedStorage]] = []
        for storage in (tensor.untyped_storage() for tensor in tensors):
            # Tensors may share one.
            if storage.nbytes():
                self._copies.append((storage, UntypedStorage(storage.nbytes()).copy_(storage)))
                storage.resize_(0)
        torch.cuda.empty_cache()

    def restore(self) -> None:
        while self._copies:
            storage, copy = self._copies.pop()
            storage.resize_(copy.nbytes())
            storage.copy_(copy)
