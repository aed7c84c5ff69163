"""Finds where a completion has spelt one of its stop strings."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

from rollout.chat.tokenizer import decode, load_tokenizer


class StopStrings:
    """Owns the model's tokenizer, which is loaded when a request first has stop strings."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def end(self, token_ids: Sequence[int], new: int, stop: Sequence[str]) -> int | None:
        """How many of `token_ids` it takes to spell a string of `stop`, if one of the last `new` completes it."""
        if not stop:
            return None
        # A token has at least one byte.
        reach = max(len(text.encode()) for text in stop)
        for end in range(len(token_ids) - new + 1, len(token_ids) + 1):
            tail = self._decode(token_ids[max(0, end - reach) : end])
            if any(text in tail for text in stop):
                return end
        return None

    @cached_property
    def _decode(self) -> Any:
        _, tokenizer = load_tokenizer(self._folder)
        return partial(decode, tokenizer, tokenizer.encode("\n", add_special_tokens=False))
