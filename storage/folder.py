"""Durable files under a local folder or an fsspec URL."""

import os
import secrets
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import fsspec
from fsspec.implementations.local import LocalFileSystem

from storage.errors import DamageError, InputError


class File(NamedTuple):
    """A finished file, by its path within the run directory."""

    path: str
    size: int
    crc32: int


def unique() -> str:
    """A part of a file name that keeps two writers, or two attempts, apart."""
    return secrets.token_hex(4)


class Folder:
    """Paths are relative to `url`. A file is whole once it has its name; one being written is hidden by a dot."""

    def __init__(self, url: str | os.PathLike[str]) -> None:
        try:
            self.fs, self.root = fsspec.url_to_fs(os.fspath(url), use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise InputError(f"{url}: {error}") from None
        self.is_local = isinstance(self.fs, LocalFileSystem)
        self.url: str = self.root if self.is_local else self.fs.unstrip_protocol(self.root)
        if "::" in os.fspath(url):
            # A chain of file systems cannot be spelled again from its outermost link.
            self.url = os.fspath(url)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        # Each process finds its own credentials.
        return Folder, (self.url,)

    def at(self, path: str) -> str:
        """`path` as the file system knows it."""
        return f"{self.root}/{path}"

    def check_bucket(self) -> None:
        """Some stores make a bucket at the first put, which would hide a mistyped name."""
        bucket = self.root.partition("/")[0]
        try:
            # Keys that are limited to a prefix may not ask about their bucket.
            with suppress(PermissionError):
                _io(self.fs.info, bucket)
        except FileNotFoundError:
            raise InputError(f"{self.url}: there is no bucket {bucket!r}. Rollbook does not create one") from None

    def names(self, path: str = "") -> list[str]:
        """What is directly inside `path`; nothing if it is absent."""
        try:
            found = os.listdir(self.at(path)) if self.is_local else _io(self.fs.ls, self.at(path), detail=False)
        except FileNotFoundError:
            return []
        return sorted(name.rstrip("/").rpartition("/")[2] for name in found)

    def walk(self, path: str) -> list[str]:
        """Every file below `path`."""
        # Some object stores keep an emptied folder, and list it as if it were a file.
        found = (name[len(self.root) + 1 :] for name in _io(self.fs.find, self.at(path)))
        return [name for name in found if name != path and not name.endswith("/")]

    def get(self, path: str) -> bytes | None:
        try:
            return _io(self.fs.cat_file, self.at(path))
        except FileNotFoundError:
            return None

    def read(self, file: File) -> bytes:
        """The content of a committed file, checked against its size and checksum."""
        data = self.get(file.path)
        self._compare(file, None if data is None else File(file.path, len(data), zlib.crc32(data)))
        return data or b""

    def open(self, file: File) -> IO[bytes]:
        """A committed file of the right size, for a reader that wants a part of it and checks that part itself."""
        try:
            stream = _io(self.fs.open, self.at(file.path), "rb", cache_type="none")
        except FileNotFoundError:
            raise self.damage(file.path, "it is missing") from None
        if stream.size != file.size:
            stream.close()
            self._compare(file, file._replace(size=stream.size))
        if not self.is_local:
            stream.read = partial(_io, stream.read)
        return stream

    def verify(self, file: File, copy: str | None = None) -> None:
        """Check a committed file, or a local `copy` of it."""
        with self.open(file) if copy is None or self.is_local else open(copy, "rb") as stream:
            self._compare(file, _measure(file.path, stream))

    def damage(self, path: str, cause: object) -> DamageError:
        return DamageError(f"{self.url}/{path} is damaged: {cause}")

    def _compare(self, file: File, found: File | None) -> None:
        if found is None:
            raise self.damage(file.path, "it is missing")
        if found.size != file.size:
            raise self.damage(file.path, f"it has {found.size} bytes, and had {file.size} when it was committed")
        if found.crc32 != file.crc32:
            raise self.damage(file.path, "its checksum is not the committed one")

    def write(self, path: str, data: bytes) -> File:
        if self.is_local:
            with self._staged(path, data) as staged:
                os.replace(staged, self.at(path))
            _sync(Path(self.at(path)).parent)
        else:
            _io(self.fs.pipe_file, self.at(path), data)
        return File(path, len(data), zlib.crc32(data))

    def create(self, path: str, data: bytes) -> bool:
        """Write `path` only if it is absent, and say whether this call did. No rival may have the same `data`."""
        created = self._create(path, data) == data
        if created and self.is_local:
            _sync(Path(self.at(path)).parent)
        return created

    def fill(self, files: Mapping[str, bytes]) -> list[File]:
        """Write those of `files` that are absent, and describe them all as they then are."""
        folders = {Path(self.root, parent) for path in files for parent in Path(path).parents if self.is_local}
        for folder in sorted(folders):
            folder.mkdir(parents=True, exist_ok=True)
        with ThreadPoolExecutor(1 if self.is_local else 8) as pool:
            found = dict(zip(files, pool.map(self._create, files, files.values()), strict=True))
        for folder in folders:
            _sync(folder)
        return [File(path, len(data), zlib.crc32(data)) for path, data in found.items()]

    def _create(self, path: str, data: bytes, retries: int = 4) -> bytes:
        """What `path` holds once it exists."""
        try:
            if self.is_local:
                # fsspec's own local mode="create" checks and then writes, so racing writers can both win.
                with self._staged(path, data) as staged:
                    os.link(staged, self.at(path))
            else:
                _io(self.fs.pipe_file, self.at(path), data, mode="create")
        except OSError:
            # A loser's error varies by store, and a winner can get one too: from NFS, or from a retried request.
            found = self.get(path)
            if found is None and retries and not self.is_local:
                # S3 answers 409 while a rival's put is in flight, and botocore does not retry that.
                time.sleep(2 / 2**retries)
                return self._create(path, data, retries - 1)
            if found is None:
                raise
            return found
        return data

    def stage(self, path: str) -> Path:
        """Where a library may write a large file that `seal` or `share` will then put at `path`."""
        if not self.is_local:
            return Path(tempfile.gettempdir(), f"rollbook-{unique()}{unique()}")
        target = Path(self.at(path))
        _make(target.parent)
        return target.with_name(f".{target.name}.{unique()}")

    def share(self, staged: Path, path: str) -> None:
        """Let other machines read a staged file, with no promise that it outlives a crash."""
        if self.is_local:
            os.replace(staged, self.at(path))
        else:
            try:
                _io(self.fs.put_file, str(staged), self.at(path))
            finally:
                staged.unlink()

    def seal(self, staged: Path, path: str) -> File:
        with staged.open("rb") as stream:
            file = _measure(path, stream)
            if self.is_local:
                os.fsync(stream.fileno())
        self.share(staged, path)
        if self.is_local:
            _sync(staged.parent)
        return file

    def copy(self, source: "Folder", file: File) -> None:
        """Bring a committed file of another run to the same path here."""
        staged = self.stage(file.path)
        with source.open(file) as stream, staged.open("wb") as target:
            shutil.copyfileobj(stream, target, 1 << 24)
        source._compare(file, self.seal(staged, file.path))

    @contextmanager
    def local(self, paths: Sequence[str]) -> Iterator[list[str]]:
        """Files of one folder as local files with the same names, for as long as the block lasts."""
        if self.is_local:
            yield [self.at(path) for path in paths]
            return
        with tempfile.TemporaryDirectory(prefix="rollbook-") as folder:
            copies = [f"{folder}/{path.rpartition('/')[2]}" for path in paths]
            for path, copy in zip(paths, copies, strict=True):
                try:
                    _io(self.fs.get_file, self.at(path), copy)
                except FileNotFoundError:
                    raise self.damage(path, "it is missing") from None
            yield copies

    def remove(self, paths: Sequence[str]) -> None:
        """Delete files, and the folders that this leaves empty. One that is already gone is no error."""
        for path in paths:
            with suppress(FileNotFoundError):
                _io(self.fs.rm_file, self.at(path))
        if self.is_local:
            for parent in sorted({p for path in paths for p in Path(path).parents[:-1]}, reverse=True):
                with suppress(OSError):
                    os.rmdir(self.at(str(parent)))

    @contextmanager
    def provisional(self) -> Iterator[None]:
        """If the block makes this folder, or its parents, and leaves them empty, they are removed again."""
        made = [path for path in (Path(self.root), *Path(self.root).parents) if self.is_local and not path.exists()]
        try:
            yield
        finally:
            with suppress(OSError):
                for path in made:
                    os.rmdir(path)

    @contextmanager
    def _staged(self, path: str, data: bytes) -> Iterator[Path]:
        staged = self.stage(path)
        try:
            with staged.open("wb") as stream:
                stream.write(data)
                stream.flush()
                os.fsync(stream.fileno())
            yield staged
        finally:
            staged.unlink(missing_ok=True)


def _io(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A store's client has exceptions of its own, as for missing credentials. Callers expect only OSError."""
    try:
        return call(*args, **kwargs)
    except OSError:
        raise
    except Exception as error:
        raise OSError(str(error) or type(error).__name__) from error


def _measure(path: str, stream: IO[bytes]) -> File:
    size = crc = 0
    while block := stream.read(1 << 24):
        size, crc = size + len(block), zlib.crc32(block, crc)
    return File(path, size, crc)


def _make(folder: Path) -> None:
    if not folder.is_dir():
        _make(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync(folder.parent)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
