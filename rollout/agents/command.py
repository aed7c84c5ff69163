"""`rollout.command`: an agent that is a program, in any language."""

import asyncio
import json
import os
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from subprocess import PIPE
from typing import Any
from urllib.parse import urlsplit

from dataflow.guarded import programs_environment
from rollout.agents.reaper import reaped
from rollout.agents.trajectory import AgentError, Episode
from rollout.endpoint import Endpoint
from rollout.records import Prompt
from storage.errors import InputError

KEPT_BYTES = 1 << 20
SECONDS_TO_END = 10
_ALIASES = {"OPENAI_API_BASE": "OPENAI_BASE_URL"} | dict.fromkeys(
    ("ANTHROPIC_API_BASE", "ANTHROPIC_API_URL"), "ANTHROPIC_BASE_URL"
)
SHOWN_CHARACTERS = 1800
"""Of each stream, so that both fit in an episode's error."""


def check(command: Sequence[str]) -> None:
    if command and not shutil.which(command[0]):
        raise InputError(f"rollout.command: there is no program {command[0]}, or it is not executable")


async def run(command: Sequence[str], home: str | None, prompt: Prompt, endpoint: Endpoint, episode: Episode) -> Any:
    """Play `episode`, in the folder `home` if this machine has it. Returns the program's reward, or None."""
    output, errors, stop = bytearray(), bytearray(), asyncio.Event()
    # If asyncio is cancelled while it starts a process, it kills the reaper and so leaves the program behind.
    running = asyncio.create_task(_run(command, home, prompt, _environment(endpoint), (output, errors), stop))
    try:
        status = await asyncio.shield(running)
    finally:
        stop.set()
        await asyncio.wait([running], timeout=SECONDS_TO_END)
        episode.output = _shown("output", output) + _shown("errors", errors)
    if status:
        raise AgentError(f"rollout.command exited with status {status}")
    return _reward(output)


async def _run(
    command: Sequence[str],
    home: str | None,
    prompt: Prompt,
    variables: dict[str, str],
    kept: tuple[bytearray, bytearray],
    stop: asyncio.Event,
) -> int:
    with tempfile.TemporaryFile() as given:
        given.write(json.dumps(asdict(prompt)).encode() + b"\n")
        given.seek(0)
        cwd = home if home and os.path.isdir(home) else None
        process = await asyncio.create_subprocess_exec(
            *reaped(command), stdin=given, stdout=PIPE, stderr=PIPE, env=variables, cwd=cwd, start_new_session=True
        )

    async def end() -> None:
        try:
            await stop.wait()
        finally:
            with suppress(ProcessLookupError):
                process.terminate()

    ending = asyncio.create_task(end())
    try:
        await asyncio.gather(*map(_keep_end, (process.stdout, process.stderr), kept))
        return await process.wait()
    finally:
        ending.cancel()


def _environment(endpoint: Endpoint) -> dict[str, str]:
    variables = programs_environment() | {
        "OPENAI_BASE_URL": endpoint.base_url,
        "OPENAI_API_KEY": endpoint.api_key,
        "ANTHROPIC_BASE_URL": endpoint.anthropic_url,
        "ANTHROPIC_API_KEY": endpoint.api_key,
    }
    # Some clients prefer these older names, by which a user's shell may point them elsewhere.
    variables |= {name: variables[ours] for name, ours in _ALIASES.items() if name in variables}
    # A cluster's proxy cannot reach a worker's loopback.
    direct = [variables.get("no_proxy") or variables.get("NO_PROXY"), urlsplit(endpoint.base_url).hostname]
    return variables | dict.fromkeys(("no_proxy", "NO_PROXY"), "*" if "*" in direct else ",".join(filter(None, direct)))


async def _keep_end(stream: asyncio.StreamReader | None, kept: bytearray) -> None:
    while stream and (data := await stream.read(KEPT_BYTES)):
        kept += data
        del kept[:-KEPT_BYTES]


def _shown(name: str, kept: bytearray) -> str:
    text = kept.decode(errors="replace").rstrip()
    return f"The end of the program's {name}:\n{text[-SHOWN_CHARACTERS:]}\n" if text else ""


def _reward(output: bytearray) -> Any:
    try:
        last = json.loads(output.rstrip().rpartition(b"\n")[2])
    except (ValueError, RecursionError):
        return None
    return last.get("reward") if isinstance(last, dict) else None
