"""The `reward` section."""

import re
from difflib import get_close_matches
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from rollout.section import Section

BUILT_IN = ("math", "exact", "regex", "length")


class RewardConfig(Section):
    """How an episode is scored."""

    functions: list[str] = Field(default=["math"])
    """Built-in names (math, exact, regex, length) or functions of your own, as in my.py:score."""
    weights: list[float] | None = None
    """One for each function; all 1 if not given."""
    timeout: float = Field(default=30.0, gt=0)
    """Seconds that one call of a function may take before its sample is left unscored."""
    pass_threshold: float = 1.0
    """An episode has passed when its reward is at least this."""
    max_concurrent: int = Field(default=64, ge=1)
    """How many calls of async functions each rollout worker runs at once."""
    pattern: str = ""
    """The regular expression that `regex` looks for in the completion."""
    length_margin: float = Field(default=0.2, gt=0, le=1)
    """The last share of rollout.max_new_tokens, over which `length` falls from 0 to -1."""

    @field_validator("functions", "weights", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | int | float) else value

    @field_validator("functions")
    @classmethod
    def _known(cls, functions: list[str]) -> list[str]:
        for name in functions:
            if ":" not in name and name not in BUILT_IN:
                nearest = [] if name.endswith(".py") else get_close_matches(name.lower(), BUILT_IN, n=1)
                if nearest:
                    raise ValueError(f"{name!r} is not a built-in reward; did you mean {nearest[0]!r}?")
                raise ValueError(f"{name!r} is not one of {', '.join(BUILT_IN)}; name your own as in my.py:score")
        return functions

    @field_validator("pattern")
    @classmethod
    def _compiles(cls, pattern: str) -> str:
        try:
            re.compile(pattern)
        except (re.error, OverflowError) as error:
            raise ValueError(f"not a regular expression: {error}") from None
        return pattern

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.weights is not None and len(self.weights) != len(self.functions):
            raise ValueError(f"reward.weights needs one number for each of {self.functions}, not {self.weights}")
        if "regex" in self.functions and not self.pattern:
            raise ValueError("the regex reward needs reward.pattern")
        return self
