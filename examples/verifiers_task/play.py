"""Plays one verifiers task through the endpoint. It runs in an environment of its own, which has verifiers."""

import asyncio
import json
import os
import sys
from difflib import SequenceMatcher

import verifiers.v1 as vf
from openai import AsyncOpenAI
from verifiers.v1.runtimes import ProgramResult

# verifiers finds a harness by the name of its module.
__all__ = ["OneReply"]


class Repeat(vf.Task[vf.TaskData]):
    """Put your own task here, or take one from a taskset."""

    @vf.reward
    async def likeness(self, task, trace) -> float:
        return SequenceMatcher(None, trace.last_reply, task.name).ratio()


class OneReply(vf.Harness[vf.HarnessConfig]):
    """The built-in harnesses install their programs when they are first used. This one needs nothing."""

    NEEDS_CONTAINER = EXECUTES_CODE = False

    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data):
        async with AsyncOpenAI(base_url=endpoint, api_key=secret) as client:
            await client.chat.completions.create(model=ctx.model, messages=[{"role": "user", "content": data.prompt}])
        return ProgramResult(0, "", "")


async def main(prompt):
    # Left alone, the runtime and the client would be those of verifiers' own cloud.
    config = vf.AgentConfig(
        harness={"id": "play"},
        runtime={"type": "subprocess"},
        model="policy",
        client={"type": "eval", "base_url": os.environ["OPENAI_BASE_URL"], "api_key_var": "OPENAI_API_KEY"},
    )
    task = Repeat(vf.TaskData(prompt=prompt["messages"][-1]["content"], name=prompt["answer"]))
    trace = await vf.make_agent(config).run(task)
    if trace.errors:
        sys.exit(str(trace.errors[-1]))
    print(json.dumps({"reward": trace.reward}))


if __name__ == "__main__":
    asyncio.run(main(json.load(sys.stdin)))
