"""Episodes that are played on workers of their own, with engines that the generators lend them.

    episode worker: agent ⇄ RemoteEngine ⇄ link ⇄ `lend` ⇄ engine :generator

The driver pairs the two for each batch. After a failure on either side, that batch is played again.
"""

import asyncio
import itertools
import time
import traceback
import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from dataflow import link
from rollout.engines import LISTENER, EngineDeadError, Generator, Listener, Sampler
from rollout.model.source import starting_folder
from rollout.player import Batch, Player, WorkerSetup, WrittenBatch
from rollout.records import CacheKey, Completion, Sampling
from storage import images

PROGRESS_SECONDS = 1.0
"""How often at most an engine says that it is still sampling a request."""
_listening: set[asyncio.Task[None]] = set()


@dataclass(frozen=True)
class EngineFailure:
    """What a lent engine raised. It is the generator's fault, so it is returned to the driver and not raised."""

    cause: str
    traceback: str = ""
    kinds: tuple[str, ...] = ("EngineDeadError",)


class EpisodeWorker(Player):
    """Plays and scores episodes, and needs no device and no weights. It owns a link to each engine that it has used."""

    def __init__(self, setup: WorkerSetup, role: str, rank: int, **_: Any) -> None:
        super().__init__(setup, role, rank)
        folder = str(starting_folder(setup.model, setup.revision, weights=False))
        self._load_episodes(setup.chat(folder))
        self._engines: dict[str, RemoteEngine] = {}

    async def play(self, batch: Batch, address: str) -> WrittenBatch | EngineFailure:
        if address not in self._engines or self._engines[address].failure:
            self._engines[address] = RemoteEngine(address)
        engine = self._engines[address]
        playing = asyncio.create_task(self._generate(batch, engine))
        try:
            # An episode may be busy with a tool for an hour, and not notice that it has no engine.
            await asyncio.wait([playing, engine.reading], return_when=asyncio.FIRST_COMPLETED)
            if not playing.done():
                return engine.failure or EngineFailure("its engine was given up")
            await playing
        finally:
            playing.cancel()
        return await self.score(batch.path)

    async def give_up(self, address: str) -> None:
        """A frozen generator never hangs up by itself."""
        if engine := self._engines.pop(address, None):
            engine.reading.cancel()

    async def sleep(self) -> None:
        """It has no device to give over."""


class RemoteEngine:
    """Owns a link to one generator's engine, and the requests that it has not yet answered."""

    def __init__(self, address: str) -> None:
        self._linked: asyncio.Future[link.Link] = asyncio.Future()
        self._pending: dict[int, tuple[asyncio.Future[Completion], Listener]] = {}
        self._numbers, self._keys = itertools.count(1), weakref.WeakKeyDictionary[CacheKey, int]()
        self._forgotten: list[int] = []
        self.failure: EngineFailure | None = None
        self.reading = asyncio.create_task(self._read(address))
        """Ends with the link, or at the engine's first failure. Open requests then wait to be cancelled."""

    async def generate(self, token_ids: Sequence[int], sampling: Sampling) -> Completion:
        linked, number, answer = await asyncio.shield(self._linked), next(self._numbers), asyncio.Future[Completion]()
        self._pending[number] = answer, LISTENER.get()
        settings = vars(sampling) | {
            "stop_ids": tuple(sampling.stop_ids),
            "cache_key": self._number(sampling.cache_key),
            "images": tuple(image.data for image in sampling.images),
        }
        while self._forgotten:
            linked.send("forget", self._forgotten.pop())
        linked.send("generate", number, tuple(token_ids), settings)
        try:
            return await answer
        except asyncio.CancelledError:
            linked.send("cancel", number)
            raise
        finally:
            del self._pending[number]

    def _number(self, key: CacheKey | None) -> int:
        if key and key not in self._keys:
            self._keys[key] = next(self._numbers)
            weakref.finalize(key, self._forgotten.append, self._keys[key])
        return self._keys[key] if key else 0

    async def _read(self, address: str) -> None:
        try:
            linked = await link.connect(address)
        except OSError as error:
            self.failure = EngineFailure(f"an episode worker cannot reach its engine: {error}")
            return
        self._linked.set_result(linked)
        try:
            async for kind, number, *values in linked:
                answer, listener = self._pending.get(number, (None, None))
                if not answer or not listener or answer.done():
                    continue
                if kind == "queued":
                    listener(*values)
                elif kind == "failed":
                    self.failure = EngineFailure(*values)
                    return
                else:
                    tokens, logprobs, versions, reason = values
                    answer.set_result(Completion(list(tokens), list(logprobs), list(versions), reason))
            self.failure = EngineFailure("its engine hung up on an episode worker")
        finally:
            linked.close()


async def lend(patience: float, engine: Generator) -> str:
    """Serve `engine` for as long as its generator lives, and say at which address. This runs on the generator."""
    address = asyncio.Future[str]()

    async def listen() -> None:
        async with link.listening(partial(_serve, _Watched(engine, patience))) as found:
            address.set_result(found)
            await asyncio.Future()

    _listening.add(task := asyncio.create_task(listen()))
    task.add_done_callback(_listening.discard)
    either: list[asyncio.Future[Any]] = [task, address]
    await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
    if task.done():
        task.result()
    return address.result()


class _Watched:
    """An engine that fails once it has had work and sampled nothing for `patience` seconds.

    The driver has no call on a generator that only lends, and would blame the episode worker that waits for it.
    """

    def __init__(self, engine: Sampler, patience: float) -> None:
        self._engine, self._patience, self._sampled_at = engine, patience, 0.0

    async def generate(self, token_ids: Sequence[int], sampling: Sampling) -> Completion:
        began, tell = time.monotonic(), LISTENER.get()

        def hear(is_queued: bool) -> None:
            self._sampled_at = self._sampled_at if is_queued else time.monotonic()
            tell(is_queued)

        LISTENER.set(hear)
        request = asyncio.create_task(self._engine.generate(token_ids, sampling))
        try:
            while (left := max(began, self._sampled_at) + self._patience - time.monotonic()) > 0:
                if (await asyncio.wait([request], timeout=left))[0]:
                    return request.result()
            raise EngineDeadError(f"its engine hung for {self._patience:g} s, which is half of cluster.call_timeout")
        finally:
            request.cancel()


async def _serve(engine: Sampler, linked: link.Link) -> None:
    requests: dict[int, asyncio.Task[None]] = {}
    keys = defaultdict[int, CacheKey](CacheKey)
    try:
        async for kind, number, *values in linked:
            if kind == "generate":
                token_ids, settings = values
                settings["stop_ids"], key = frozenset(settings["stop_ids"]), settings.pop("cache_key")
                settings["images"] = tuple(map(images.held, settings["images"]))
                sampling = Sampling(**settings, cache_key=keys[key] if key else None)
                requests[number] = asyncio.create_task(_answer(engine, linked, number, token_ids, sampling))
                requests[number].add_done_callback(partial(requests.pop, number))
            elif kind == "forget":
                keys.pop(number, None)
            elif number in requests:
                requests[number].cancel()
    finally:
        for request in requests.values():
            request.cancel()


async def _answer(engine: Sampler, linked: link.Link, number: int, token_ids: list[int], sampling: Sampling) -> None:
    loop, said, said_at = asyncio.get_running_loop(), False, 0.0

    def tell(is_queued: bool) -> None:
        nonlocal said, said_at
        if is_queued != said or loop.time() - said_at > PROGRESS_SECONDS:
            said, said_at = is_queued, loop.time()
            linked.send("queued", number, is_queued)

    LISTENER.set(tell)
    try:
        linked.send("sampled", number, *vars(await engine.generate(list(token_ids), sampling)).values())
    except Exception as error:
        kinds = tuple(kind.__name__ for kind in type(error).__mro__)
        linked.send("failed", number, str(error) or kinds[0], traceback.format_exc(), kinds)
