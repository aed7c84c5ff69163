"""A stream of small messages between members on two workers. It passes neither the scheduler nor the driver.

A link is one of Dask's own connections, so it listens where its worker does, and has the same TLS.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import distributed.comm

from dataflow import host


class Link:
    """Owns one connection. Messages are tuples of numbers, text and tuples, and those of one moment travel together."""

    def __init__(self, comm: distributed.comm.Comm) -> None:
        self._comm, self._outbox = comm, asyncio.Queue[tuple[Any, ...]]()
        self._writing = asyncio.create_task(self._write())

    def send(self, *message: Any) -> None:
        self._outbox.put_nowait(message)

    async def __aiter__(self) -> AsyncIterator[tuple[Any, ...]]:
        """The other side's messages, until either side closes or dies."""
        with suppress(OSError):
            while True:
                for message in await self._comm.read():
                    yield message

    def close(self) -> None:
        self._writing.cancel()
        self._comm.abort()

    async def _write(self) -> None:
        with suppress(OSError):
            while True:
                messages = [await self._outbox.get()]
                messages += [self._outbox.get_nowait() for _ in range(self._outbox.qsize())]
                await self._comm.write(messages)


async def connect(address: str) -> Link:
    """Call this on a member's event loop. Raises OSError."""
    security = host.current_worker().security.get_connection_args("worker")
    return Link(await distributed.comm.connect(address, deserialize=False, **security))


@asynccontextmanager
async def listening(serve: Callable[[Link], Awaitable[None]]) -> AsyncIterator[str]:
    """The address at which each new link is given to `serve`. Enter this on a member's event loop."""

    async def handle(comm: distributed.comm.Comm) -> None:
        link = Link(comm)
        try:
            await serve(link)
        finally:
            link.close()

    worker = host.current_worker()
    scheme, place = distributed.comm.parse_address(worker.address)
    # Workers that are threads of one process have no port.
    ip = "" if scheme == "inproc" else distributed.comm.unparse_host_port(distributed.comm.parse_host_port(place)[0], 0)
    security = worker.security.get_listen_args("worker")
    listener = await distributed.comm.listen(f"{scheme}://{ip}", handle, deserialize=False, **security)
    try:
        yield listener.contact_address
    finally:
        listener.stop()
