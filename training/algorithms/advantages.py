"""From the rewards of a group's scored episodes to their advantages. To add one, enter it in `ADVANTAGES`."""

import math
from collections.abc import Callable, Iterable, Sequence

from rollout.code import Code

Advantage = Callable[[Sequence[float]], Sequence[float]]


def centred(rewards: Sequence[float]) -> list[float]:
    # A difference within float32's rounding counts as none, or standardising would blow it up into a signal.
    if not rewards or math.isclose(min(rewards), max(rewards), rel_tol=2e-7, abs_tol=1e-12):
        return [0.0] * len(rewards)
    mean = math.fsum(rewards) / len(rewards)
    return [reward - mean for reward in rewards]


def standardised(rewards: Sequence[float]) -> list[float]:
    deviations = centred(rewards)
    spread = math.hypot(*deviations) / math.sqrt(max(1, len(rewards) - 1))
    return [deviation / (spread + 1e-6) for deviation in deviations]


def leave_one_out(rewards: Sequence[float]) -> list[float]:
    return [deviation * len(rewards) / max(1, len(rewards) - 1) for deviation in centred(rewards)]


def fixed_baseline(rewards: Sequence[float]) -> list[float]:
    """A group of wrong answers still has a signal, which makes each of them less likely."""
    return [reward - 1.0 for reward in rewards]


def one(rewards: Sequence[float]) -> list[float]:
    return [1.0] * len(rewards)


ADVANTAGES: dict[str, Advantage] = {
    "standardised": standardised,
    "centred": centred,
    "leave_one_out": leave_one_out,
    "fixed_baseline": fixed_baseline,
    "one": one,
}


def load_advantage(name: str, code: Code) -> Advantage:
    """The built-in advantage `name`, or the user's own, as in my.py:name."""
    return ADVANTAGES.get(name) or code.load(name)


def has_signal(advantages: Iterable[float]) -> bool:
    """Whether a scored group can teach anything: some advantage is not 0.

    Where no algorithm applies, as in an evaluation or an import, the advantages are the `centred` rewards.
    """
    return any(advantages)
