"""Algorithms as presets over a few independent settings, and the advantages that they use."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

from rollout.section import Section

Average = Literal["tokens", "sequences", "fixed"]
Importance = Literal["truncate", "mask", "none"]
LOSSES = ("ppo", "gspo", "cispo", "sft")

_GRPO = {
    "advantage": "standardised",
    "loss": "ppo",
    "clip_low": 0.2,
    "clip_high": 0.2,
    "average": "tokens",
    "importance": "truncate",
}
PRESETS: dict[str, dict[str, Any]] = {
    "grpo": _GRPO,
    "dr_grpo": _GRPO | {"advantage": "centred", "average": "fixed"},
    "dapo": _GRPO | {"clip_high": 0.28},
    "gspo": _GRPO | {"loss": "gspo", "clip_low": 3e-4, "clip_high": 4e-4, "average": "sequences"},
    "cispo": _GRPO | {"loss": "cispo", "clip_high": 4.0},
    "rloo": _GRPO | {"advantage": "leave_one_out"},
    "sft": _GRPO | {"advantage": "one", "loss": "sft", "importance": "none"},
}


class Objective(Section):
    """A plan's settings: the loss and the optimiser, with the preset resolved. The train section explains each."""

    advantage: str
    loss: str
    clip_low: float
    clip_high: float
    average: Average
    importance: Importance
    importance_cap: float
    kl: float
    entropy_bonus: float
    betas: tuple[float, float]
    weight_decay: float
    max_grad_norm: float

    @property
    def needs_advantage(self) -> bool:
        """Whether a row's gradient is exactly zero when its advantage is, so that the row can be skipped."""
        return self.loss in LOSSES and not self.kl and not self.entropy_bonus


def vary(rewards: Sequence[float]) -> bool:
    """Whether `rewards` differ by more than float32's rounding, which standardising would blow up into a signal."""
    return bool(rewards) and not math.isclose(min(rewards), max(rewards), rel_tol=2e-7, abs_tol=1e-12)


def centred(rewards: Sequence[float]) -> list[float]:
    mean = math.fsum(rewards) / len(rewards)
    return [reward - mean for reward in rewards] if vary(rewards) else [0.0] * len(rewards)


def standardised(rewards: Sequence[float]) -> list[float]:
    deviations = centred(rewards)
    spread = math.hypot(*deviations) / math.sqrt(max(1, len(rewards) - 1))
    return [deviation / (spread + 1e-6) for deviation in deviations]


def leave_one_out(rewards: Sequence[float]) -> list[float]:
    return [deviation * len(rewards) / max(1, len(rewards) - 1) for deviation in centred(rewards)]


ADVANTAGES: dict[str, Callable[[Sequence[float]], Sequence[float]]] = {
    "standardised": standardised,
    "centred": centred,
    "leave_one_out": leave_one_out,
    "one": lambda rewards: [1.0] * len(rewards),
}
