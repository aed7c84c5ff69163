"""Where a project's files are on this machine: in their own folder, or in a temporary copy of it."""

import fcntl
import os
import shutil
import stat
import tempfile
import weakref
from contextlib import suppress
from importlib.util import decode_source
from pathlib import Path

from rollout.code.graph import Graph
from storage.errors import InputError

_PREFIX = "rollbook-code-"
_LOCK = "in-use"


class Location:
    """Owns the copy, if one is needed. It gives a module its `__file__`, and is never where the code is read from."""

    def __init__(self, graph: Graph, home: str | None) -> None:
        self._home, self._copy = home or os.getcwd(), ""
        try:
            # Only a process that works where the driver does can rely on the original data files.
            if (graph.data and home != os.getcwd()) or not all(self._is_there(graph, path) for path in graph.texts):
                self._make_copy(graph)
        except (OSError, ValueError) as error:
            raise InputError(f"the run's code cannot be copied to {tempfile.gettempdir()}: {error}") from None

    def of(self, path: str) -> str:
        """The absolute path of a file or folder of the graph."""
        # An absolute path that is normalised has no `..`, so no stored path leads out of the copy.
        return self._copy + self._original(path)

    def _original(self, path: str) -> str:
        return "/" + os.path.normpath(os.path.join(self._home, os.path.expanduser(path))).lstrip("/")

    def _is_there(self, graph: Graph, path: str) -> bool:
        file = Path(self._original(path))
        with suppress(OSError, SyntaxError, ValueError):
            return file.is_file() and (path in graph.data or decode_source(file.read_bytes()) == graph.texts[path])
        return False

    def _make_copy(self, graph: Graph) -> None:
        _remove_abandoned()
        folder = tempfile.mkdtemp(prefix=_PREFIX)
        lock = os.open(f"{folder}/new", os.O_CREAT | os.O_RDWR)
        weakref.finalize(self, _remove, folder, lock, os.getpid())
        with suppress(OSError):  # Some file systems have no locks.
            fcntl.flock(lock, fcntl.LOCK_EX)
            os.rename(f"{folder}/new", f"{folder}/{_LOCK}")
        self._copy = f"{folder}/files"
        for path in graph.texts:
            os.makedirs(os.path.dirname(self.of(path)), exist_ok=True)
            Path(self.of(path)).write_bytes(graph.content(path))
        # Links come last, so that nothing is written through one.
        for original in {
            each for path in [*graph.texts, *graph.tops] for each in Path(self._original(path)).parents[:2]
        }:
            self._link_the_rest(original)

    def _link_the_rest(self, original: Path) -> None:
        """Files that were too large or too secret to send are still found where this machine has them."""
        with suppress(OSError):
            is_shared = original.stat().st_mode & stat.S_ISVTX
            copy = f"{self._copy}{original}".rstrip("/")
            if not is_shared and os.path.realpath(copy) == os.path.realpath(self._copy) + str(original).rstrip("/"):
                for name in set(os.listdir(original)).difference(os.listdir(copy)):
                    os.symlink(original / name, f"{copy}/{name}")


def _remove(folder: str, lock: int, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
    os.close(lock)


def _remove_abandoned() -> None:
    """A process that is killed leaves its copy behind, but not its lock on it."""
    for path in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError), open(path / _LOCK, "r+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(path)
