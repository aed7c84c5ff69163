"""The settings of a generator."""

from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import Field

from rollout.section import Section

Vision = Literal["frozen", "trained"]


class EngineConfig(Section):
    engine: Literal["auto", "builtin", "vllm"] = "auto"
    """What generates. auto is vllm on a GPU where it is installed, and builtin elsewhere."""
    tensor_parallel: int = Field(1, ge=1)
    """How many GPUs one vllm generator spans."""
    memory_share: float | None = Field(None, gt=0, le=1)
    """The share of its device's memory that a generator may use. By default 0.8 of a GPU's, and 0.2 on a CPU."""
    max_batch: int = Field(256, ge=1)
    """The most sequences that one generator decodes at once."""
    max_probe_gap: float | None = Field(None, gt=0)
    """The run stops if a generator's logprobs of a test sentence are further than this from the trainer's, on average.
    By default 0.02 in float32 and 0.5 in bfloat16."""


@dataclass(frozen=True)
class EngineSetup:
    """All that an engine is built from."""

    config: EngineConfig
    folder: str
    """A local Hugging Face folder with the weights of version 0."""
    dtype: str = "auto"
    lora_rank: int = 0
    threads: int = 1
    gpus: tuple[str, ...] = ()
    shared: bool = False
    """Whether another role takes turns with this engine on its device."""
    longest: int | None = None
    """How many tokens a sequence of this run can have, if the settings limit that."""
    vision: Vision | None = None
    """None if no image is expected."""
    image_args: dict[str, Any] = field(default_factory=dict)

    @property
    def memory_share(self) -> float:
        return self.config.memory_share or (0.8 if self.gpus else 0.2)
