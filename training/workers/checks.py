"""Whether a worker that somebody else started can serve a run."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from dataflow.cluster import Cluster
from dataflow.errors import WorkerError, WorkerLostError
from dataflow.placement import Worker
from storage.errors import InputError
from storage.folder import Folder, unique
from training.provenance import source_version


async def check_workers(cluster: Cluster, workers: Sequence[Worker], folder: Folder) -> None:
    """Check borrowed workers with a file where the run is to be, leaving no trace of it."""
    probe = f".probe-{unique()}"
    with folder.provisional():
        try:
            folder.write(probe, b"")
        except OSError as error:
            raise InputError(f"{folder.url} cannot be written: {error.strerror or error}") from None
        try:
            await asyncio.gather(*(check_worker(cluster, worker, folder, probe) for worker in set(workers)))
        finally:
            with suppress(OSError):
                folder.remove([probe])


async def check_worker(cluster: Cluster, worker: Worker, folder: Folder, path: str) -> None:
    """Raise InputError unless `worker` runs the driver's code, and can read `path` in `folder`."""
    try:
        theirs = await asyncio.wrap_future(cluster.apply(worker, "check", source_version))
    except WorkerLostError:
        raise
    except WorkerError as error:
        theirs = f"none that works ({error.cause})"
    if theirs != (ours := source_version()):
        raise InputError(f"worker {worker} has another Rollbook: {theirs}, where the driver has {ours}")
    try:
        cause = await asyncio.wrap_future(cluster.apply(worker, "check", _unreachable, folder.url, path))
    except WorkerLostError:
        raise
    except WorkerError as error:
        cause = error.cause
    if cause:
        raise InputError(f"worker {worker} cannot reach the run directory {folder.url}: {cause}")


def _unreachable(url: str, path: str) -> str | None:
    return "it sees another folder, or none; use a shared one or a bucket" if Folder(url).get(path) is None else None
