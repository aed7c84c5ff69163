"""The one writer of a run's training log."""

import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor

from storage import events, tensors
from storage.errors import InputError, RunError
from storage.folder import Folder, unique
from storage.history import RECORD, History, read_record

SCRATCH = "scratch"
# Whatever lies here uncommitted is a dead writer's. Evaluations, dumps and logs may be another live process's.
SWEPT = ("trajectories/train", "plans", "ledger", "metrics", "tensors/steps", "checkpoints", "models", SCRATCH)
# A launcher opens its job's logs and keys before the run begins.
BEFORE_A_RUN = {"logs", "launch"}
ATOMIC_STORES = {"s3", "gs", "abfs"}


class FencedError(RunError):
    """A newer driver has taken the run over."""


def new_directory(label: str) -> str:
    """Where a run goes if the user has not said."""
    return f"runs/{label}-{time.strftime('%Y%m%d-%H%M%S')}"


def check_target(folder: Folder) -> events.Record | None:
    """The record of the run in `folder`, or None if a new run may be made there. Changes nothing."""
    protocols = {folder.fs.protocol} if isinstance(folder.fs.protocol, str) else set(folder.fs.protocol)
    if not folder.is_local and not protocols & ATOMIC_STORES:
        raise InputError(
            f"{folder.url} cannot hold a run, because that store cannot create a file only if it is absent. "
            "Use a local or shared folder, S3, GCS or Azure"
        )
    record = read_record(folder)
    if record is not None:
        return record
    try:
        if not folder.is_local:
            folder.check_bucket()
        others = [name for name in folder.names() if name not in BEFORE_A_RUN and not name.startswith(".")]
    except OSError as error:
        raise InputError(f"{folder.url} cannot be listed: {error.strerror or error}") from None
    if others:
        raise InputError(f"{folder.url} is not a run directory and is not empty (it holds {others[0]}): choose another")
    return None


def check_new(folder: Folder) -> None:
    """For commands that only ever make a run."""
    if check_target(folder):
        raise InputError(f"{folder.url} already holds a run: choose another --out")


def _check_commits(folder: Folder) -> None:
    """Race writers for one key. Some S3 servers accept the condition on a put and do not keep it."""
    key = f".probe-{unique()}"
    try:
        with ThreadPoolExecutor(4) as pool:
            winners = sum(pool.map(lambda n: folder.create(key, bytes([n])), range(4)))
    finally:
        folder.remove([key])
    if winners != 1:
        raise InputError(f"{folder.url} cannot commit safely: {winners} of 4 racing writers created the same file")


class Writer:
    """Makes the run in `folder` from `record`, or takes over the one that is there."""

    def __init__(self, folder: Folder, record: events.Record) -> None:
        self.folder = folder
        try:
            if not folder.is_local:
                _check_commits(folder)
            folder.create(RECORD, record.model_dump_json(indent=2).encode())
        except OSError as error:
            raise InputError(f"{folder.url} cannot be written: {error.strerror or error}") from None
        self._history: History | None = History(folder)
        history = self._history
        if history.record.run_id != record.run_id:
            raise InputError(f"another run has just been started in {folder.url}")
        self.record, self._log = history.record, history.log
        origin = {name: getattr(record, name) for name in events.Origin.model_fields}
        found = self._listing()
        while True:
            started = events.Started(
                writer=len(history.starts) + 1, host=socket.gethostname(), pid=os.getpid(), **origin
            )
            if self._log.append(started):
                break
            history.refresh()
        history.apply(started)
        self._sweep(found, history)
        tensors.create_groups(folder)

    def take_history(self) -> History:
        """The run as it was taken over. The writer does not keep it, so that its memory stays flat."""
        history, self._history = self._history, None
        assert history is not None
        return history

    def commit(self, event: events.Event) -> None:
        if self._log.append(event):
            return
        newest = History(self.folder).starts[-1]
        raise FencedError(f"a newer driver (process {newest.pid} on {newest.host}) has taken over {self.folder.url}")

    def remove(self, saved: events.Saved) -> None:
        self.commit(events.Removed(what=saved.what, step=saved.step))
        self.folder.remove([file.path for file in saved.files])

    def end(self, event: events.Ended) -> None:
        found = self._listing()
        self.commit(event)
        self._sweep(found, History(self.folder))

    def _listing(self) -> list[str]:
        # Taken before a commit that proves this to be the newest writer, so it holds no file of a newer one.
        paths = [path for part in SWEPT for path in self.folder.walk(part)]
        paths += [path for path in self.folder.walk("log/train") if "/." in path]
        paths += [f"tensors/{name}" for name in self.folder.names("tensors") if name.startswith(".")]
        return paths + [name for name in self.folder.names() if name.startswith(f".{RECORD}.")]

    def _sweep(self, found: list[str], history: History) -> None:
        keep = {file.path for file in history.files()} | set(tensors.GROUPS)
        self.folder.remove([path for path in found if path not in keep])
