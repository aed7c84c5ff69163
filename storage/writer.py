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


def check_resumable(record: events.Record, url: str) -> events.Pins:
    """The pins of a run that training may go on in."""
    if record.command not in ("train", "reproduce") or record.pins is None:
        raise InputError(f"{url} was made by `rollbook {record.command}`, so it cannot be trained on: replay it")
    return record.pins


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
    """A driver's right to commit to a run, until a newer driver takes it. It owns the driver's `History`."""

    def __init__(self, folder: Folder, record: events.Record, history: History | None = None) -> None:
        """Make the run in `folder` from `record`, or take over the one that is there.

        A caller that has read that run's `history` hands it over, so that the log is folded only once.
        """
        self.folder = folder
        # The folder may have been emptied since.
        history = history if history and history.record == read_record(folder) else None
        try:
            if not folder.is_local:
                _check_commits(folder)
            folder.create(RECORD, record.model_dump_json(indent=2).encode())
        except OSError as error:
            raise InputError(f"{folder.url} cannot be written: {error.strerror or error}") from None
        self.history = history or History(folder)
        self.record = self.history.record
        if self.record.run_id != record.run_id:
            raise InputError(f"another run has just been started in {folder.url}")
        found = self._listing()
        self._started = self._take_over(record)
        self._sweep(found)
        tensors.create_groups(folder)

    def commit(self, event: events.Event) -> None:
        """Add `event` to the log and to `history`, or raise FencedError."""
        self._check_not_fenced()
        while not self.history.append(event):
            self.history.refresh()
            self._check_not_fenced()
        if isinstance(event, events.Saved) and event.what == "checkpoint":
            # A recovery starts from this checkpoint, so the driver's memory need not grow with the steps before it.
            self.history.compact(through=event.step)

    def remove(self, saved: events.Saved) -> None:
        self.commit(events.Removed(what=saved.what, step=saved.step))
        self.folder.remove([file.path for file in saved.files])

    def end(self, event: events.Ended) -> None:
        """Commit how the run ended, and delete the files that were written for it and never committed."""
        found = self._listing()
        self.commit(event)
        self._sweep(found)

    def _take_over(self, origin: events.Origin) -> events.Started:
        fields = {name: getattr(origin, name) for name in events.Origin.model_fields}
        while True:
            self.history.refresh()
            number = len(self.history.starts) + 1
            started = events.Started(writer=number, host=socket.gethostname(), pid=os.getpid(), **fields)
            if self.history.append(started):
                return started

    def _check_not_fenced(self) -> None:
        if (newest := self.history.starts[-1]) is not self._started:
            driver = f"process {newest.pid} on {newest.host}"
            raise FencedError(f"a newer driver ({driver}) has taken over {self.folder.url}")

    def _listing(self) -> list[str]:
        # Taken before a commit that proves this to be the newest writer, so it holds no file of a newer one.
        paths = [path for part in SWEPT for path in self.folder.walk(part)]
        paths += [path for path in self.folder.walk("log/train") if "/." in path]
        paths += [f"tensors/{name}" for name in self.folder.names("tensors") if name.startswith(".")]
        return paths + [name for name in self.folder.names() if name.startswith(f".{RECORD}.")]

    def _sweep(self, found: list[str]) -> None:
        self.folder.remove([path for path in self.history.uncommitted(found) if path not in tensors.GROUPS])
