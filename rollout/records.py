"""The records that pass between prompts, agents, generators and rewards."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from storage.images import Image

Message = dict[str, Any]
Schema = dict[str, Any]
"""A tool, as OpenAI's chat API describes one."""
FinishReason = Literal["stop", "length", "error"]
SegmentReason = Literal["start", "conversation", "resample", "edit", "tools", "template"]
"""Why a segment began, rather than going on from an earlier one."""


@dataclass(frozen=True)
class Prompt:
    """One task, before any chat template."""

    id: str
    """A hash of the messages, the answer and the other columns: the same in every run."""
    dataset: str
    messages: list[Message]
    """If the last one is the assistant's, the model continues it."""
    answer: Any = None
    row: dict[str, Any] = field(default_factory=dict)
    """Every column of the source row, as JSON values."""
    is_text: bool = False
    """Whether the source gave a string, not messages."""
    tools: list[Schema] = field(default_factory=list)
    """The schemas of the row's own tools, which the model is shown."""
    images: tuple[Image, ...] = ()
    """Those that have their marks in `messages` and `row`."""


@dataclass(frozen=True)
class Demonstration:
    """A conversation to imitate."""

    prompt: Prompt
    replies: list[Message]
    """All that follows the prompt. Of these, the assistant's messages are in the loss, unless their weight is 0."""


def is_imitated(message: Message) -> bool:
    """Whether it is a reply that says something, and that the data does not keep out of the loss."""
    said = str(message.get("content") or "").strip() or message.get("tool_calls") or message.get("function_call")
    return bool(message["role"] == "assistant" and message.get("weight") != 0 and said)


class CacheKey:
    """Stands for one trajectory. While it lives, an engine may keep what it computed for its last turn."""


@dataclass(frozen=True)
class Sampling:
    """How to draw one completion. Temperature 0 is greedy."""

    max_new_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    seed: int = 0
    stop_ids: frozenset[int] = frozenset()
    stop: tuple[str, ...] = ()
    """Strings that end the completion, with the token that completes one."""
    cache_key: CacheKey | None = field(default=None, compare=False)
    """Given if another turn may follow."""
    images: tuple[Image, ...] = field(default=(), compare=False)
    """Those whose ids are among the tokens, so that they reach the engine."""


@dataclass
class Completion:
    """What a generator sampled, the stop token included. The three lists are of one length."""

    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    finish_reason: FinishReason = "length"


@dataclass
class Segment:
    """One token sequence of an episode. A token that was not sampled has logprob 0 and version -1."""

    token_ids: list[int]
    logprobs: list[float]
    versions: list[int]
    prompt: str
    """The text before the first sampled token, as the model saw it."""
    completion: str
    """The text from the first sampled token on, without the final stop token."""
    messages: list[Message]
    """The conversation at the segment's end."""
    finish_reason: FinishReason
    reason: SegmentReason | None = None
    """None if it was sampled elsewhere."""
    tools: Sequence[Schema] = ()
    """The schemas that the model was shown."""
    images: tuple[Image, ...] = ()
    image_token: int | None = None
    """The model's own id for their tokens, which in `token_ids` have ids of ours."""

    @property
    def loss_mask(self) -> list[bool]:
        return [version >= 0 for version in self.versions]


@dataclass
class Rollout:
    """One finished episode. With no segments it was rejected by its agent, or failed if it has an error."""

    segments: list[Segment]
    reward: float | None = None
    """What the environment or the agent gave, if anything."""
    error: str | None = None
    cut: bool = False
    """Whether a limit on its turns or its context ended it before its agent did."""


@dataclass(frozen=True)
class Score:
    """An episode's reward, or None if it could not be scored."""

    reward: float | None
    components: dict[str, float] = field(default_factory=dict)
    error: str | None = None
    """The traceback or time-out of a reward function that failed on this episode."""


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that depends on `parts` alone, in any process and release."""
    return int.from_bytes(hashlib.sha256(json.dumps(parts).encode()).digest()[:8]) >> 1
