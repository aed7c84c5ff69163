"""Episodes played against a generator whose replies are written out."""

import asyncio
import re
from pathlib import Path

from rollout.agents.config import AgentConfig
from rollout.agents.episodes import Episodes
from rollout.chat.template import Chat
from rollout.code import Code
from rollout.records import Completion, Prompt, Sampling
from tests import tiny

DOCS = "\n".join(re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/agents.md").read_text(), re.S))
PROMPT = Prompt("p1", "test", [{"role": "user", "content": "Go."}], answer="3", row={"top": 100})
SAMPLING = Sampling(max_new_tokens=200, seed=5)
CALL = '<tool_call>{"name":"add",  "arguments":{"a":1,"b":2}}</tool_call>'
WITH_TOOLS = "{% if tools %}Call with <tool_call>: {{ tools | tojson }}{% endif %}" + tiny.CHATML
FORGETS_THINKING = tiny.CHATML.replace("m.content", "m.content.split('</think>')[-1]")
TWO_TURNS = """
class Env:
    def reset(self, prompt):
        self.turns = 0
    def step(self, reply):
        self.turns += 1
        return "Again.", 0.25, self.turns == 2
"""


def tiny_chat(template=tiny.CHATML, context=2000, stop_ids=(tiny.EOS,)):
    return Chat(tiny.tokenizer(template), frozenset(stop_ids), context)


TINY = tiny_chat()


class Script:
    """Gives `replies` in turn, the last for ever. Text is followed by a stop token; ids are given as they are."""

    def __init__(self, *replies, chat=TINY):
        self.chat, self.replies, self.requests, self.emitted = chat, replies, [], []

    async def generate(self, token_ids, sampling):
        turn = len(self.requests)
        self.requests.append((list(token_ids), sampling))
        await asyncio.sleep(0)
        reply = self.replies[min(turn, len(self.replies) - 1)]
        if isinstance(reply, BaseException):
            raise reply
        if reply is None:
            await asyncio.Event().wait()
        ids = [*ids_of(reply, self.chat), self.chat.tokenizer.eos_token_id] if isinstance(reply, str) else reply
        ids = ids[: sampling.max_new_tokens]
        self.emitted += ids
        reason = "stop" if ids[-1] in sampling.stop_ids else "length"
        return Completion(ids, [-1.0 - turn] * len(ids), [turn] * len(ids), reason)


def ids_of(text, chat=TINY):
    return chat.tokenizer.encode(text, add_special_tokens=False)


def build(source="", chat=TINY, **config):
    return Episodes(AgentConfig(**config), chat, Code({"my.py": source}))


def play(script, source="", prompt=PROMPT, sampling=SAMPLING, **config):
    return asyncio.run(build(source, script.chat, **config).run(prompt, script, sampling))


def module_of(source):
    return Code({"my.py": source}).load("my.py:Env").reset.__globals__


def sampled(*segments):
    return [token for one in segments for token, mask in zip(one.token_ids, one.loss_mask, strict=True) if mask]


def results(rollout):
    return [message["content"] for message in rollout.segments[-1].messages if message["role"] == "tool"]
