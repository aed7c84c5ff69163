"""The Zarr group of a run: `steps/N/…`, which the log commits, and `dumps/…`."""

import asyncio
import io
import json
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from functools import lru_cache
from zipfile import ZipFile, ZipInfo

import numpy as np
import zarr
from numcodecs import VLenUTF8, Zstd
from zarr.abc.store import ByteRequest
from zarr.core.buffer import Buffer, BufferPrototype
from zarr.storage import FsspecStore, LocalStore, MemoryStore, WrapperStore

from storage import urls
from storage.folder import File, Folder

GROUPS = ("tensors/zarr.json", "tensors/steps/zarr.json")
CHUNK = 1 << 20
_GROUP = b'{"zarr_format": 3, "node_type": "group", "attributes": {}}'


def create_groups(folder: Folder) -> None:
    for path in GROUPS:
        if folder.get(path) is None:
            folder.write(path, _GROUP)


def write_step(folder: Folder, step: int, arrays: Mapping[str, np.ndarray], zipped: bool = False) -> list[File]:
    """Write one step's flat arrays. A fenced driver's trainer may take the same step, so no file is ever replaced."""
    encoded = {f"{name}/{key}": data for name, array in arrays.items() for key, data in _encode(array)}
    encoded["zarr.json"] = _GROUP
    if not zipped:
        return folder.fill({f"tensors/steps/{step}/{key}": data for key, data in encoded.items()})
    with ZipFile(file := io.BytesIO(), "w") as archive:
        for key, data in encoded.items():
            archive.writestr(ZipInfo(key), data)
    return folder.fill({f"tensors/steps/{step}.zip": file.getvalue()})


def _encode(array: np.ndarray) -> Iterator[tuple[str, bytes]]:
    """The files of a flat Zarr array. Zarr's own writer takes 4 ms an array, and does not make them durable."""
    size, text = min(max(len(array), 1), CHUNK), array.dtype.kind == "T"
    codec = {"name": "vlen-utf8"} if text else {"name": "bytes", "configuration": {"endian": "little"}}
    meta = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": [len(array)],
        "data_type": "string" if text else array.dtype.name,
        "fill_value": "" if text else 0,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [size]}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "codecs": [codec, {"name": "zstd", "configuration": {"level": 0, "checksum": False}}],
    }
    yield "zarr.json", json.dumps(meta).encode()
    for number, start in enumerate(range(0, len(array), size)):
        chunk = np.concatenate([array[start : start + size], np.zeros(max(0, start + size - len(array)), array.dtype)])
        yield f"c.{number}", Zstd(0).encode(VLenUTF8().encode(chunk.astype(object)) if text else chunk)


def open_group(folder: Folder, files: Iterable[File]) -> zarr.Group:
    """The run's group, whose steps are those made of the committed `files`."""
    url = urls.below(folder.address, "tensors")
    store = LocalStore(url, read_only=True) if folder.is_local else FsspecStore.from_url(url, read_only=True)
    committed = {file.path.removeprefix("tensors/"): file for file in files if file.path.startswith("tensors/")}
    return zarr.open_group(_Committed(store, folder, committed), mode="r", zarr_format=3)


class _Committed(WrapperStore):
    """Hides steps that have no outcome, and checks the others: plain Zarr reads a lost chunk as zeros."""

    def __init__(self, store: LocalStore | FsspecStore, folder: Folder, files: dict[str, File]) -> None:
        super().__init__(store)
        self._folder, self._files = folder, files

    async def get(self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None) -> Buffer | None:
        if not key.startswith("steps/") or f"tensors/{key}" in GROUPS:
            return await self._store.get(key, prototype, byte_range)
        if key in self._files:
            data: bytes | None = await asyncio.to_thread(self._folder.read, self._files[key])
        else:
            data = (await self._zipped_beside(key)).get(key)
        if data is None:
            return None
        return await MemoryStore({key: prototype.buffer.from_bytes(data)}).get(key, prototype, byte_range)

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        prefix = prefix.rstrip("/")
        if prefix.partition("/")[0] == "steps":
            keys = [*self._files, *await self._zipped_beside(prefix)]
            below = (key[len(prefix) + 1 :] for key in keys if key.startswith(f"{prefix}/"))
            for name in dict.fromkeys(key.partition("/")[0].removesuffix(".zip") for key in below):
                yield name
        else:
            async for name in self._store.list_dir(prefix):
                yield name

    async def _zipped_beside(self, key: str) -> dict[str, bytes]:
        """Every key of the same step, if that is zipped."""
        file = self._files.get("/".join(key.split("/")[:2]) + ".zip")
        return await asyncio.to_thread(_unzipped, self._folder, file) if file else {}


@lru_cache(2)
def _unzipped(folder: Folder, file: File) -> dict[str, bytes]:
    step = file.path.removeprefix("tensors/").removesuffix(".zip")
    with ZipFile(io.BytesIO(folder.read(file))) as archive:
        return {f"{step}/{name}": archive.read(name) for name in archive.namelist()}
