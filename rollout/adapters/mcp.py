"""An MCP server's tools, as `rollout.tools`."""

import asyncio
import importlib.util
import os
import shlex
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from dataflow.guarded import programs_environment
from rollout.agents.reaper import reaped
from rollout.records import Schema
from storage.errors import InputError

LISTING_SECONDS = 60


class McpServer:
    """A URL, or a command that speaks on its standard streams. Each episode connects anew, and so runs its own copy."""

    def __init__(self, target: str, home: str | None) -> None:
        if importlib.util.find_spec("mcp") is None:
            raise InputError("rollout.tools: an MCP server needs mcp: install Rollbook with the [mcp] extra")
        self._target, self._home = target, home if home and os.path.isdir(home) else None
        try:
            # This thread may have an event loop already.
            with ThreadPoolExecutor(1) as thread:
                self.schemas = thread.submit(asyncio.run, self._list()).result()
        except Exception as error:  # The SDK's transports have no common error, and come in groups.
            cause: BaseException = error
            while isinstance(cause, BaseExceptionGroup):
                cause = cause.exceptions[0]
            raise InputError(f"rollout.tools: the MCP server {target} did not list its tools: {cause!r}") from None
        if not self.schemas:
            raise InputError(f"rollout.tools: the MCP server {target} has no tools")

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[dict[str, Callable]]:
        """A function for each tool, by its name."""
        async with self._client() as client:
            yield {(name := tool["function"]["name"]): partial(_call, client, name) for tool in self.schemas}

    def _client(self) -> Any:
        from mcp import Client, StdioServerParameters
        from mcp.client.stdio import stdio_client

        if self._target.startswith(("http://", "https://")):
            return Client(self._target)
        program, *arguments = reaped(shlex.split(self._target))
        server = StdioServerParameters(command=program, args=arguments, env=programs_environment(), cwd=self._home)
        # In a notebook, sys.stderr is no file.
        return Client(stdio_client(server, errlog=2))

    async def _list(self) -> list[Schema]:
        async with asyncio.timeout(LISTING_SECONDS), self._client() as client:
            pages = [await client.list_tools()]
            while cursor := pages[-1].next_cursor:
                pages.append(await client.list_tools(cursor=cursor))
        return [_schema(tool) for page in pages for tool in page.tools]


def _schema(tool: Any) -> Schema:
    parameters = {"type": "object", "properties": {}} | tool.input_schema
    function = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
    return {"type": "function", "function": function}


async def _call(client: Any, name: str, /, **arguments: Any) -> Any:
    result = await client.call_tool(name, arguments)
    if not result.is_error and any(part.type == "image" for part in result.content):
        return [
            {"type": "image", "source": {"base64": part.data}} if part.type == "image" else getattr(part, "text", "")
            for part in result.content
        ]
    text = "\n".join(getattr(part, "text", f"[{part.type}]") for part in result.content)
    return f"Error: {text}" if result.is_error else text or result.structured_content
