"""Algorithms, as presets over a few independent settings."""

from typing import Any, Literal

from rollout.section import Section

Average = Literal["tokens", "sequences", "fixed"]
Importance = Literal["truncate", "mask", "none"]
# The keys of `losses.LOSSES`, which the driver does not import, because that would load torch.
LOSS_NAMES = ("ppo", "gspo", "cispo", "sft")

_GRPO = {
    "advantage": "standardised",
    "loss": "ppo",
    "clip_low": 0.2,
    "clip_high": 0.2,
    "average": "tokens",
    "importance": "truncate",
    "teacher_weight": 0.0,
}
PRESETS: dict[str, dict[str, Any]] = {
    "grpo": _GRPO,
    "dr_grpo": _GRPO | {"advantage": "centred", "average": "fixed"},
    "dapo": _GRPO | {"clip_high": 0.28},
    "gspo": _GRPO | {"loss": "gspo", "clip_low": 3e-4, "clip_high": 4e-4, "average": "sequences"},
    "cispo": _GRPO | {"loss": "cispo", "clip_high": 4.0},
    "rloo": _GRPO | {"advantage": "leave_one_out"},
    "sft": _GRPO | {"advantage": "one", "loss": "sft", "importance": "none"},
    "distill": _GRPO | {"teacher_weight": 1.0},
}


class Objective(Section):
    """A plan's settings: the loss and the optimiser, with the preset resolved. The train section explains each."""

    advantage: str
    loss: str
    clip_low: float
    clip_high: float
    average: Average | Literal["episodes"]
    """A plan says "episodes" for `sequences` if an episode has several rows. Its "sequences" are single rows."""
    importance: Importance
    importance_cap: float
    kl: float
    entropy_bonus: float
    betas: tuple[float, float]
    weight_decay: float
    max_grad_norm: float
    teacher_weight: float = 0.0

    @property
    def needs_advantage(self) -> bool:
        """Whether a row's gradient is exactly zero when its advantage is, so that the row can be skipped."""
        return self.loss in LOSS_NAMES and not (self.kl or self.entropy_bonus or self.teacher_weight)
