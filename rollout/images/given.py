"""Images as data sets, tools and clients give them."""

import base64
import binascii
import io
import sys
from collections.abc import Callable
from typing import Any

from storage.errors import InputError
from storage.images import MAX_BYTES, MAX_PIXELS, Image, checked

PLACEHOLDER = "<image>"
"""Where in a text the next of a row's images goes."""
PART_TYPES = ("image", "image_url", "input_image")
Fetch = Callable[[str], bytes]


def is_picture(value: Any) -> bool:
    """Whether it is ours or Pillow's."""
    pillow = sys.modules.get("PIL.Image")
    return isinstance(value, Image) or bool(pillow and isinstance(value, pillow.Image))


def is_part(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("type"), str) and value["type"] in PART_TYPES


def image_of(value: Any, fetch: Fetch | None = None) -> Image | None:
    """The image in a cell or a content part, or None if that is empty.

    Only with `fetch` may it be a path or a URL, so nothing is read on the word of a model or an agent.
    """
    match value:
        case None | "":
            return None
        case Image():
            return value
        case bytes() | bytearray():
            return checked(bytes(value))
        case str() if value.startswith("data:"):
            return _from_base64(value.partition(",")[2])
        case str() if fetch:
            return checked(fetch(value))
        case str():
            raise InputError(f"an image must come as a data URL or as itself, since none is fetched: {value!r:.80}")
        case {"type": "base64", "data": str(text)} | {"base64": str(text)}:
            return _from_base64(text)
        case dict():
            inner = (value.get(key) for key in ("bytes", "image", "image_url", "source", "url", "path", "file_id"))
            return image_of(next((one for one in inner if one is not None), None), fetch)
    if not is_picture(value):
        raise InputError(f"an image should be a path, bytes, a data URL or one of Pillow's, not {value!r:.80}")
    if value.width * value.height > MAX_PIXELS:
        raise InputError(f"the image is over the limit of {MAX_PIXELS:,} pixels")
    try:
        is_plain = value.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
        (value if is_plain else value.convert("RGB")).save(file := io.BytesIO(), "PNG", exif=value.getexif() or None)
    except (OSError, ValueError) as error:
        raise InputError(f"the image is broken: {error}") from None
    return checked(file.getvalue())


def as_text(content: Any, keep: Callable[[Image], object]) -> Any:
    """An image, or a list of texts, images and content parts, as text with a mark for each image. `keep` gets those.

    Anything that holds no image stays as it is.
    """
    parts = content if isinstance(content, list | tuple) else [content]
    if not any(is_picture(part) or (is_part(part) and _has_payload(part)) for part in parts):
        return content
    texts = []
    for part in parts:
        if (is_picture(part) or is_part(part)) and (image := image_of(part)):
            keep(image)
            texts.append(str(image))
        elif isinstance(text := part.get("text") if isinstance(part, dict) else part, str):
            texts.append(text)
        else:
            raise InputError(f"beside an image there can be only text and other images, not {part!r:.80}")
    return "".join(texts)


def with_marks(value: Any, keep: Callable[[Image], object]) -> Any:
    """An observation or a result, which may also be a list of messages, with `as_text` for whatever holds images."""
    if isinstance(value, list) and value and all(isinstance(one, dict) and "role" in one for one in value):
        changed = [(one, as_text(one.get("content"), keep)) for one in value]
        return [one if text is one.get("content") else one | {"content": text} for one, text in changed]
    return as_text(value, keep)


def _has_payload(part: dict[str, Any]) -> bool:
    """A tool's own record may have the type "image" too, as a search result might."""
    return part.keys() - {"type", "detail"} in ({"image"}, {"image_url"}, {"source"})


def _from_base64(text: str) -> Image:
    if len(text) > 2 * MAX_BYTES:
        raise InputError(f"the image is over the limit of {MAX_BYTES >> 20} MiB")
    try:
        return checked(base64.b64decode(text))
    except (binascii.Error, UnicodeError):
        raise InputError("the image's data is not base64") from None
