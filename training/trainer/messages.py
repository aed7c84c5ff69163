"""What the driver and the ranks tell each other."""

from dataclasses import dataclass

from storage.folder import File

MICRO_BATCH_TOKENS = {"cpu": 512, "gpu": 8192}


@dataclass(frozen=True)
class PolicySetup:
    model: str
    revision: str | None = None
    dtype: str = "auto"
    lora_rank: int = 0
    seed: int = 0
    activation_checkpointing: bool | None = None
    compile: bool = True
    cpu_offload: bool = False
    chat_template: str | None = None


@dataclass(frozen=True)
class Result:
    """What rank 0 reports of a step."""

    applied: list[bool]
    finite: bool
    metrics: dict[str, float]
    files: list[File]
