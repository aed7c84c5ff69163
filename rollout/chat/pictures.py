"""Images in a chat template. Everywhere else a message is text, with a mark where an image stands."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from rollout.images.processor import Processor
from rollout.records import Message
from storage import images
from storage.errors import InputError
from storage.images import MARK, Image

_HIDDEN = "\ufdd1"
"""Stands in for the placeholder where a message's own text spells that."""


def split(text: str) -> Iterator[str | Image]:
    """Texts and images by turns. A mark of an image that nothing holds is only text: no model is ever shown a hash."""
    start = 0
    for mark in MARK.finditer(text) if "<image:" in text else ():
        if image := images.find(mark[1]):
            yield from (text[start : mark.start()], image)
            start = mark.end()
    yield text[start:]


def as_parts(content: Any) -> Any:
    if not isinstance(content, str):
        return content
    parts = [
        {"type": "text", "text": one} if isinstance(one, str) else {"type": "image"} for one in split(content) if one
    ]
    return parts or [{"type": "text", "text": ""}]


def rendered(apply: Callable[[list[Message]], str], messages: list[Message], processor: Processor, parts: bool) -> str:
    """The template frames each image in its own way, and its placeholder then becomes the image's mark again.

    With `parts`, it is given every content as a list of those.
    """
    texts = [text if isinstance(text := message.get("content"), str) else "" for message in messages]
    shown = [[one for one in split(text) if isinstance(one, Image)] for text in texts]
    if not any(shown):
        return apply(
            [message | {"content": as_parts(message.get("content"))} for message in messages] if parts else messages
        )
    placeholder, given = processor.placeholder, []
    for message, text, own in zip(messages, texts, shown, strict=True):
        hidden = text.replace(_HIDDEN, "").replace(placeholder, _HIDDEN)
        given.append(message | {"content": as_parts(hidden) if own or parts else hidden} if text else message)
    found = [image for own in shown for image in own]
    if (text := apply(given)).count(placeholder) != len(found):
        roles = sorted({message["role"] for message, own in zip(messages, shown, strict=True) if own})
        raise InputError(
            f"the chat template does not show each image that the messages of the {' and '.join(roles)} have"
        )
    following = iter(found)
    return re.sub(re.escape(placeholder), lambda _: str(next(following)), text).replace(_HIDDEN, placeholder)
