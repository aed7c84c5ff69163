"""Images, which are known by the hash of their files. In text, `<image:HASH>` stands for one."""

from __future__ import annotations

import hashlib
import io
import re
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from storage.errors import InputError
from storage.folder import File, Folder

if TYPE_CHECKING:
    import PIL.Image

MARK = re.compile(r"<image:([0-9a-f]{32})>")
MARK_LENGTH = len("<image:>") + 32
MAX_PIXELS, MAX_BYTES = 40_000_000, 32 << 20
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
KEY_DIGITS = 11
"""So many of an id's first digits tell apart the images that a process holds at one time."""
_ORIENTATION = 0x0112

_held: WeakValueDictionary[str, Image] = WeakValueDictionary()


class Image:
    """One picture, as the file that it came in. `open()` gives it as Pillow's, and `str()` as a message spells it."""

    def __init__(self, data: bytes) -> None:
        self.data, self.id = data, id_of(data)

    def open(self) -> PIL.Image.Image:
        """In RGB, the right way up, and with white behind whatever is transparent."""
        from PIL import Image, ImageOps

        picture = ImageOps.exif_transpose(_header(self.data))
        if picture.has_transparency_data:
            picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        elif picture.mode.startswith("I;16"):
            picture = picture.point(lambda value: value / 257)
        return picture.convert("RGB")

    def __str__(self) -> str:
        return f"<image:{self.id}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return held, (self.data,)


def id_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def held(data: bytes) -> Image:
    """The process's one `Image` of a file that has been checked. `find` knows it for as long as something holds it."""
    new = Image(data)
    return _held.setdefault(new.id[:KEY_DIGITS], new)


def find(image_id: str) -> Image | None:
    """By its id, or by the first `KEY_DIGITS` of that."""
    found = _held.get(image_id[:KEY_DIGITS])
    return found if found and found.id.startswith(image_id) else None


def checked(data: bytes) -> Image:
    """Raises InputError if it is not a whole picture within the limits. Its size is checked before it is decoded."""
    if len(data) > MAX_BYTES:
        raise InputError(f"the image is over the limit of {MAX_BYTES >> 20} MiB")
    if not find(id_of(data)):
        picture = _header(data)
        try:
            # A JPEG is then decoded at an eighth of its size.
            picture.draft(None, (1, 1))
            picture.load()
        except Exception as error:  # Each of Pillow's decoders fails in its own way.
            raise InputError(f"the image is broken: {error}") from None
    return held(data)


def size_of(image: Image) -> tuple[int, int]:
    """The width and height that `open` would give."""
    picture = _header(image.data)
    return picture.size[::-1] if picture.getexif().get(_ORIENTATION) in (5, 6, 7, 8) else picture.size


def suffix_of(image: Image) -> str:
    return {"JPEG": "jpg", "MPO": "jpg"}.get(kind := str(_header(image.data).format), kind.lower())


def _header(data: bytes) -> PIL.Image.Image:
    from PIL import Image

    too_large = f"the image is over the limit of {MAX_PIXELS:,} pixels"
    try:
        with warnings.catch_warnings(action="ignore"):
            picture = Image.open(io.BytesIO(data), formats=FORMATS)
    except Image.DecompressionBombError:
        raise InputError(too_large) from None
    except Exception:
        raise InputError(f"the image is broken, or is none of {', '.join(FORMATS)}") from None
    if picture.width * picture.height > MAX_PIXELS:
        raise InputError(f"{too_large}: it is {picture.width:,} by {picture.height:,}")
    return picture


def path_of(image_id: str) -> str:
    return f"images/{image_id[:2]}/{image_id}"


def write(folder: Folder, images: Iterable[Image]) -> list[File]:
    """Store those that the run lacks, and describe them all."""
    files = {path_of(image.id): image.data for image in images}
    return folder.fill(files) if files else []


def read(folder: Folder, image_id: str) -> Image:
    if found := find(image_id):
        return found
    if (data := folder.get(path_of(image_id))) is None or id_of(data) != image_id:
        raise folder.damage(path_of(image_id), "it is missing" if data is None else "it is not the image of that hash")
    return held(data)
