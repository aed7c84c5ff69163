"""From the `cluster` section to a cluster with enough workers."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from distributed import Client

from dataflow.cluster import Cluster
from dataflow.errors import ClusterError
from dataflow.placement import Spec, Worker
from storage.errors import InputError
from training.config.keys import ClusterConfig

T = TypeVar("T")
LOCAL_START_SECONDS = 180


@contextmanager
def open_cluster(
    config: ClusterConfig, client: Client | None, owner: str, specs: Callable[[], Sequence[Spec]]
) -> Iterator[Cluster]:
    """Join the user's cluster, or else start `specs` here. Afterwards it is left as it was found, or ended."""
    try:
        if client or config.address:
            cluster = Cluster.join(client or config.address or "", owner, config.heartbeat_timeout, config.timeout)
        else:
            cluster = Cluster.local(specs(), owner, config.heartbeat_timeout, dashboard_address(config))
        with cluster:
            yield cluster
    except ClusterError as error:
        raise InputError(str(error)) from None


async def wait_for_workers(
    cluster: Cluster, config: ClusterConfig, purpose: object, choose: Callable[[list[Worker]], T]
) -> T:
    """What `choose` makes of the workers, once enough are there and it no longer raises ClusterError."""
    own = cluster.processes
    expected, patience = (own.count, LOCAL_START_SECONDS) if own else (config.workers, config.timeout)
    deadline = time.monotonic() + patience
    while True:
        workers = await asyncio.wrap_future(cluster.workers())
        try:
            if len(workers) < expected:
                raise ClusterError(f"asked for {purpose} on {expected} worker(s), and found {len(workers)} free")
            return choose(workers)
        except ClusterError as error:
            if time.monotonic() > deadline:
                raise ClusterError(f"{error} after {patience:g} s") from None
        await asyncio.sleep(0.05)


def dashboard_address(config: ClusterConfig) -> str | None:
    port = 8787 if config.dashboard is True else config.dashboard
    return None if port is False else f"127.0.0.1:{port}"
