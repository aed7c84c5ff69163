"""What a request costs the worker that serves it. The engine sleeps, and the clients are another process."""

import asyncio
import json
import multiprocessing
import resource
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

import aiohttp

from benchmarks.measure import MODEL, Options, Row, apart
from rollout import Endpoint
from rollout.agents.config import AgentConfig
from rollout.agents.episodes import Episodes
from rollout.chat.template import Chat
from rollout.code import Code
from rollout.model.source import starting_folder
from rollout.records import Completion, Prompt, Sampling

EPISODES, TURNS = 1000, (4, 64)
REPLY = 'I will look that up. <tool_call>{"name": "read",  "arguments": {"page": %d}}</tool_call>'
RESULT = (
    "Page %d of file %d says that the shipment left the harbour on a clear morning, with every crate counted twice."
)
TOOL = {"name": "read", "description": "Read a page.", "parameters": {"properties": {"page": {"type": "integer"}}}}
endpoints: list[Endpoint] = []
ending: list[asyncio.Event] = []


def requests(options: Options) -> Iterator[Row]:
    """It runs once, since that is 64,000 requests, and each figure is the mean of a thousand."""
    costs = apart(measure, str(starting_folder(MODEL, weights=False)), EPISODES, TURNS)
    for turn, cost in zip(TURNS, costs, strict=True):
        yield Row(f"processor time for a request at turn {turn}, of {EPISODES:,} episodes", "ms", [cost])


async def agent(endpoint: Endpoint) -> None:
    endpoints.append(endpoint)
    await ending[0].wait()


class _Engine:
    def __init__(self, chat: Chat) -> None:
        self._replies = [[*chat.tokenize(REPLY % page), *chat.end_of_turn()] for page in range(100)]

    async def generate(self, token_ids: Sequence[int], sampling: Sampling) -> Completion:
        await asyncio.sleep(0.2)
        ids = self._replies[sampling.seed % 100]
        return Completion(list(ids), [-1.0] * len(ids), [0] * len(ids), "stop")


def measure(model: str, count: int, turns: Sequence[int]) -> list[float]:
    """Milliseconds for a request at each of `turns`. All the episodes take each turn together."""
    chat, config = Chat.load(model), AgentConfig(agent="agent.py:agent", max_turns=max(turns))
    episodes = Episodes(config, chat, Code({"agent.py": f"from {__name__} import agent"}))
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(_clients(theirs)), daemon=True).start()
    theirs.close()

    async def play() -> list[float]:
        ending.append(asyncio.Event())
        engine, prompt, costs = _Engine(chat), Prompt("", "", [{"role": "user", "content": ""}]), []
        playing = asyncio.gather(*(episodes.run(prompt, engine, Sampling(200, seed=seed)) for seed in range(count)))
        while len(endpoints) < count:
            await asyncio.sleep(0.05)
        ours.send(endpoints)
        for _ in range(max(turns)):
            began = time.process_time()
            ours.send("one more turn")
            await asyncio.to_thread(ours.recv)
            costs.append(1000 * (time.process_time() - began) / count)
        ours.send(None)
        ending[0].set()
        assert {tuple(len(one.messages) for one in rollout.segments) for rollout in await playing} == {
            (2 * max(turns),)
        }
        await episodes.close()
        return [costs[turn - 1] for turn in turns]

    return asyncio.run(play())


async def _clients(connection: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, 2 * resource.getrlimit(resource.RLIMIT_NOFILE)[1:])
    given: list[Endpoint] = connection.recv()
    histories: list[list[Any]] = [[{"role": "user", "content": f"Read file {n}."}] for n in range(len(given))]

    async def turn(http: aiohttp.ClientSession, number: int) -> None:
        endpoint, history = given[number], histories[number]
        body = json.dumps({"messages": history, "tools": [{"type": "function", "function": TOOL}]})
        headers = {"authorization": f"Bearer {endpoint.api_key}"}
        async with http.post(f"{endpoint.base_url}/chat/completions", data=body, headers=headers) as response:
            reply = (await response.json())["choices"][0]["message"]
        result = RESULT % (len(history), number)
        history += [reply, {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": result}]

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), raise_for_status=True) as http:
        while connection.recv():
            await asyncio.gather(*(turn(http, number) for number in range(len(given))))
            connection.send("done")
