"""An OpenEnv server, as `rollout.env`. Its protocol is a few JSON messages, so its own package is not needed."""

import asyncio
import json
import random
from contextlib import AsyncExitStack, suppress
from typing import Any

import aiohttp
from yarl import URL

from rollout.chat.calls import json_at
from rollout.chat.replies import Reader
from rollout.records import Prompt, derive_seed
from storage.errors import InputError

_SCHEMES = {"http": "http", "https": "https", "ws": "http", "wss": "https"}
_READER = Reader("")


def environment_at(address: str) -> type:
    with suppress(ValueError):
        if (url := URL(address.removesuffix("/ws"))).scheme in _SCHEMES and url.host:
            return type("OpenEnv", (OpenEnv,), {"url": url.with_scheme(_SCHEMES[url.scheme])})
    raise InputError(f"rollout.env: give an OpenEnv server as openenv:http://HOST:PORT, not {address!r:.80}")


class OpenEnv:
    """Owns one session on the server."""

    url: URL

    def __init__(self) -> None:
        self._open = AsyncExitStack()

    async def reset(self, prompt: Prompt) -> str | None:
        """A group's episodes get one seed. The row's `reset` column can hold other arguments."""
        client = await self._open.enter_async_context(aiohttp.ClientSession(raise_for_status=True))
        async with client.get(self.url / "schema") as response:
            self._text_field = _text_field((await response.json())["action"])
        arguments = {"seed": derive_seed(prompt.id) % 2**31} | (prompt.row.get("reset") or {})
        while True:
            self._socket = await self._open.enter_async_context(client.ws_connect(self.url / "ws"))
            self._receive()
            found = await self._ask("reset", arguments)
            if found.get("code") != "CAPACITY_REACHED":
                return _shown(_checked(found)["observation"]) or None
            await self._socket.close()
            await asyncio.sleep(random.SystemRandom().uniform(0.05, 0.5))

    async def step(self, reply: str) -> tuple[str, float | None, bool]:
        """The model is told of an action that the server refuses, so that it pays for one."""
        said = _READER.split(reply)[1].strip()
        try:
            action = {self._text_field: said} if self._text_field else json_at(said, said.index("{"))[0]
        except (ValueError, RecursionError):
            return "Error: give the action as a JSON object.", 0.0, False
        found = await self._ask("step", action)
        if found.get("code") in ("VALIDATION_ERROR", "EXECUTION_ERROR"):
            details = [f"{'.'.join(map(str, one['loc']))}: {one['msg']}" for one in found.get("errors", ())]
            return f"Error: {'; '.join(details) or found['message']}", 0.0, False
        return _shown(_checked(found)["observation"]), found.get("reward") or 0.0, found.get("done", False)

    async def close(self) -> None:
        await self._open.aclose()

    def _receive(self) -> None:
        """Only a socket that is being read answers pings, and the server hangs up on one that does not."""
        self._next = asyncio.create_task(self._socket.receive())
        self._next.add_done_callback(lambda done: done.cancelled() or done.exception())

    async def _ask(self, kind: str, data: Any) -> dict[str, Any]:
        with suppress(ConnectionError):  # A server that is full says so and hangs up, perhaps before it is asked.
            await self._socket.send_json({"type": kind, "data": data})
        message = await self._next
        self._receive()
        if message.type != aiohttp.WSMsgType.TEXT:
            raise ConnectionError(f"the OpenEnv server at {self.url.host} closed the session")
        return message.json()["data"]


def _checked(found: dict[str, Any]) -> dict[str, Any]:
    if "observation" not in found:
        raise RuntimeError(f"the OpenEnv server answered {found.get('code')}: {found.get('message')}")
    return found


def _text_field(schema: dict[str, Any]) -> str | None:
    """The action's one field, if that is text."""
    fields = {name: field for name, field in schema.get("properties", {}).items() if name != "metadata"}
    name, *others = fields or [""]
    return name if name and not others and fields[name].get("type") == "string" else None


def _shown(observation: dict[str, Any]) -> str:
    fields = {name: value for name, value in observation.items() if name != "metadata"}
    match list(fields.values()):
        case []:
            return ""
        case [str(text)]:
            return text
    return json.dumps(fields, ensure_ascii=False)
