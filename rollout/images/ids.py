"""The ids of images' tokens, which say whose they are.

To a model, every token of every image is the same token. In memory we give each a negative id of its own, made from its
image's hash and its place there. So prefix trees and caches, which compare ids, never take one image for another. And
an image token that the model has sampled is plain text, since it has the model's own id.

A stored row has the model's ids, with its images and their places in columns beside them.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from storage import images
from storage.folder import Folder
from storage.images import KEY_DIGITS, Image

_PLACE_BITS = 18
COLUMNS = ["images", "image_index"]


class Showing(NamedTuple):
    """One appearance of an image in a sequence."""

    image: Image
    places: np.ndarray
    """The indexes of its tokens. Other tokens may lie between them, such as those that divide its tiles."""


def of(image: Image, count: int) -> np.ndarray:
    return -1 - (int(image.id[:KEY_DIGITS], 16) << _PLACE_BITS) - np.arange(count)


def showings(ids: Sequence[int] | np.ndarray) -> Iterator[Showing]:
    """Something must hold each of these images."""
    places = np.flatnonzero((ids := np.asarray(ids)) < 0)
    keys, numbers = divmod(-1 - ids[places], 1 << _PLACE_BITS)
    starts = np.flatnonzero(numbers == 0)
    for start, own in zip(starts, np.split(places, starts[1:]), strict=False):
        image = images.find(f"{keys[start]:0{KEY_DIGITS}x}")
        assert image, "an image was let go of while its tokens were in use"
        yield Showing(image, own)


def images_in(ids: Sequence[int]) -> tuple[Image, ...]:
    return tuple(dict.fromkeys(image for image, _ in showings(ids))) if min(ids, default=0) < 0 else ()


def to_columns(ids: list[int], image_token: int | None) -> dict[str, Any]:
    if image_token is None or not (found := list(showings(ids))):
        return {"token_ids": ids}
    index = np.full(len(ids), -1, np.int32)
    for number, (_, places) in enumerate(found):
        index[places] = number
    stored = np.where(index < 0, ids, image_token).tolist()
    return {"token_ids": stored, "images": [image.id for image, _ in found], "image_index": index}


def from_columns(folder: Folder, ids: np.ndarray, names: Any, index: Any) -> tuple[np.ndarray, tuple[Image, ...]]:
    """A stored row's ids as they were in memory, and its images."""
    if names is None:
        return ids, ()
    ids, found = ids.astype(np.int64), tuple(images.read(folder, name) for name in names)
    for number, image in enumerate(found):
        ids[index == number] = of(image, int(np.sum(index == number)))
    return ids, found
