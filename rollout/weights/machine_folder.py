"""A temporary folder that the processes of one machine share. It goes with the last of them, however that ends."""

import fcntl
import hashlib
import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PREFIX = "rollbook-weights-"
POLL_SECONDS = 0.02
FROZEN_SECONDS = 10.0

# It holds its parent's lock on the folder until the parent writes or dies. Whoever lets go last can lock it alone.
_JANITOR = """
import fcntl, os, shutil, sys
path, lock = sys.argv[1], int(sys.argv[2])
os.read(0, 1)
fcntl.flock(lock, fcntl.LOCK_UN)
fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
if os.path.samestat(os.fstat(lock), os.stat(path)):
    shutil.rmtree(path)
"""


class FrozenError(Exception):
    """The process that has the folder locked has stopped without ending."""


class MachineFolder:
    """Owns this process's share in the folder of `key`. One process at a time changes it, and any number read it.

    Its content has a label, which is absent while it changes. So what a killed process has left is never trusted.
    """

    def __init__(self, key: str) -> None:
        _remove_abandoned()
        # Some clusters give all their machines one TMPDIR.
        digest = hashlib.blake2s(ascii((key, socket.gethostname(), os.getuid())).encode(), digest_size=8).hexdigest()
        self.path = Path(tempfile.gettempdir(), PREFIX + digest)
        self._label, self._lock, self._closed = self.path / "label", self.path / "lock", threading.Event()
        share = _join(self.path)
        try:
            self._janitor = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _JANITOR, self.path, str(share)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[share],
                # A worker is killed together with its whole group.
                process_group=0,
            )
        finally:
            os.close(share)

    @contextmanager
    def holding(self, label: str, change: Callable[[str | None], None]) -> Iterator[None]:
        """In this block, the content is that of `label`. If it was another's, somebody has called `change(other)`."""
        with self._lock.open("a") as lock:
            began = time.time()
            while not (_lock(lock.fileno(), fcntl.LOCK_SH) and self._read_label() == label):
                fcntl.flock(lock, fcntl.LOCK_UN)
                if _lock(lock.fileno(), fcntl.LOCK_EX):
                    self._change(label, change)
                elif time.time() - max(began, self._lock.stat().st_mtime) > FROZEN_SECONDS:
                    raise FrozenError
                elif self._closed.wait(POLL_SECONDS * random.SystemRandom().uniform(0.5, 1.5)):
                    raise InterruptedError("the generator is being closed")
            try:
                with self._showing_life():
                    yield
            finally:
                # Closing would not do it, if a fork of this process has the file too.
                fcntl.flock(lock, fcntl.LOCK_UN)

    def close(self) -> None:
        self._closed.set()
        self._janitor.communicate(b"\n")

    def _change(self, label: str, change: Callable[[str | None], None]) -> None:
        if (before := self._read_label()) != label:
            self._label.unlink(missing_ok=True)
            with self._showing_life():
                change(before)
            self._label.write_text(label)

    def _read_label(self) -> str | None:
        with suppress(FileNotFoundError):
            return self._label.read_text()
        return None

    @contextmanager
    def _showing_life(self) -> Iterator[None]:
        """A large model takes minutes, so those who wait go by signs of life and not by a time limit."""
        done = threading.Event()

        def touch() -> None:
            while not done.wait(FROZEN_SECONDS / 10):
                with suppress(OSError):
                    os.utime(self._lock)

        threading.Thread(target=touch, daemon=True).start()
        try:
            yield
        finally:
            done.set()


def _lock(descriptor: int, kind: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        return True
    return False


def _join(path: Path) -> int:
    """A shared lock on the folder. It may be removed at any moment until then."""
    while True:
        with suppress(FileExistsError):
            path.mkdir(mode=0o700)
        with suppress(FileNotFoundError):
            share = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            fcntl.flock(share, fcntl.LOCK_SH)
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(share), path.stat()):
                    return share
            os.close(share)


def _remove_abandoned() -> None:
    """When a job is killed outright, its janitors go too."""
    for path in Path(tempfile.gettempdir()).glob(PREFIX + "[0-9a-f]" * 16):
        with suppress(OSError):
            share = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                if _lock(share, fcntl.LOCK_EX) and os.path.samestat(os.fstat(share), path.stat()):
                    shutil.rmtree(path)
            finally:
                os.close(share)
