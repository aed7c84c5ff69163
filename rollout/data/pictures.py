"""A data set's images: taken out of its rows, checked, and kept once each on disk."""

import json
import os
import posixpath
import re
import tempfile
import weakref
from typing import Any

import fsspec

from rollout.data.cells import decoded, key_path, listed
from rollout.data.formats import Row
from rollout.images.given import PLACEHOLDER, image_of, is_part, is_picture
from rollout.records import Message
from storage import images
from storage.errors import InputError
from storage.images import MARK, Image

COLUMNS = ("images", "image")
_NAMES_A_PICTURE = re.compile(r"data:image/|.*\.(png|jpe?g|webp|gif|bmp|tiff?)(\?.*)?$", re.IGNORECASE)
_HAS_A_PART = re.compile(r"""["']type["']\s*:\s*["'](input_)?image""")


class Pictures:
    """Owns a nameless temporary file of images. In a row, each is replaced by its mark."""

    def __init__(self, column: str | None) -> None:
        """With no `column`, one of the usual ones counts where it holds pictures, and not, say, containers' names.

        With "", images are dropped, and their paths are data like any other.
        """
        self._column, self._places = column, dict[str, tuple[int, int]]()
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (it lives as long as this object)
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return len(self._places)

    def take(self, row: Any, folder: str) -> Any:
        """`row` with marks for its images. A relative path starts from `folder`. Raises ValueError."""
        if not isinstance(row, dict):
            return row
        slots: list[Any] = []
        try:
            row = {name: self._in_parts(cell, folder, slots) for name, cell in row.items()}
            for name in (names := [name for name in row if self._is_image_column(name, row[name])]):
                if isinstance(cell := decoded(row[name]), list):
                    row[name] = list(filter(None, (self._mark(one, folder) for one in cell)))
                else:
                    row[name] = self._mark(cell, folder)
        except InputError as error:
            raise ValueError(str(error)) from None
        if slots and not any(row[name] for name in names):
            raise ValueError("a message has a place for an image, and the row has none; see data.image_column")
        return row

    def of(self, text: str) -> tuple[Image, ...]:
        """Those that have their mark in `text`."""
        places = (self._places[name] for name in dict.fromkeys(MARK.findall(text)) if name in self._places)
        return tuple(images.held(os.pread(self._file.fileno(), size, start)) for start, size in places)

    def _is_image_column(self, name: Any, cell: Any) -> bool:
        if self._column:
            return name == self._column
        if str(name).strip().lower() not in COLUMNS or cell is None:
            return False
        first = next(iter(cell), None) if isinstance(cell := decoded(cell), list) else cell
        if isinstance(first, dict):
            first = next((first[key] for key in ("bytes", "image", "image_url", "url", "path") if first.get(key)), None)
        is_named = self._column is None and _NAMES_A_PICTURE.match(str(first or ""))
        return isinstance(first, bytes) or is_picture(first) or bool(is_named)

    def _in_parts(self, cell: Any, folder: str, slots: list[Any]) -> Any:
        """A list of messages, with text for each image part. One with no picture joins `slots`, for the row's next."""
        messages = decoded(cell) if isinstance(cell, str) and _HAS_A_PART.search(cell) else cell
        if not isinstance(messages, list):
            return cell
        found = []
        for message in messages:
            parts = decoded(message.get("content")) if isinstance(message, dict) else None
            if isinstance(parts, list) and any(map(is_part, parts)):
                parts = [one for one in parts if not is_part(one) or self._column != ""]
                texts = [{"text": self._mark(one, folder) or PLACEHOLDER} if is_part(one) else one for one in parts]
                slots += [
                    new for old, new in zip(parts, texts, strict=True) if is_part(old) and new["text"] == PLACEHOLDER
                ]
                message = message | {"content": texts}
            found.append(message)
        return found if found != messages else cell

    def _mark(self, value: Any, folder: str) -> str | None:
        if self._column == "":
            return None
        if (image := image_of(value, lambda name: _fetch(name, folder))) and image.id not in self._places:
            self._places[image.id] = self._file.tell(), self._file.write(image.data)
        return str(image) if image else None


def placed(messages: list[Message], row: Row, column: str | None) -> list[Message]:
    """With the row's images where the text says <image>, or else at the start of the user's first message."""
    if column and not key_path([column], row):
        raise ValueError(f"data.image_column {column!r} is not there; {listed(row)}")
    cells = (row[name] for name in row if (name == column if column is not None else name.strip().lower() in COLUMNS))
    marks = [one for cell in cells for one in (cell if isinstance(cell, list) else [cell]) if MARK.fullmatch(str(one))]
    if not marks:
        return messages
    shown = [message for message in messages if message["role"] != "assistant"]
    if not (count := sum(message["content"].count(PLACEHOLDER) for message in shown)):
        asked = next((message for message in shown if message["role"] == "user"), None)
        if asked is None:
            raise ValueError("the row has an image, and no message of the user's to show it in")
        text = json.dumps(shown)
        asked["content"] = "".join(mark for mark in marks if mark not in text) + asked["content"]
        return messages
    if count != len(marks):
        raise ValueError(f"the row has {len(marks)} image(s), and its text has {count} place(s) for one")
    following = iter(marks)
    for message in shown:
        message["content"] = re.sub(PLACEHOLDER, lambda _: next(following), message["content"])
    return messages


def _fetch(name: str, folder: str) -> bytes:
    """Beside the data file, or else from the working directory."""
    name = os.path.expanduser(name)
    beside = name if "://" in name else posixpath.join(folder, name.replace("\\", "/"))
    try:
        with fsspec.open(name if not os.path.exists(beside) and os.path.exists(name) else beside, expand=False) as file:
            return file.read(images.MAX_BYTES + 1)
    except Exception as error:  # Each file system has exceptions of its own.
        raise InputError(f"the image {name!r:.200} cannot be read: {type(error).__name__}: {error!s:.200}") from None
