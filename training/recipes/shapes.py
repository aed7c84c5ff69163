"""The `shapes` recipe's task: name the colour of one of four shapes. The pictures are drawn here."""

import itertools
import random
from typing import Any

from PIL import Image, ImageDraw

COLOURS = ("red", "green", "blue", "yellow", "purple", "orange", "black", "pink")
CORNERS = {"top left": (64, 64), "top right": (192, 64), "bottom left": (64, 192), "bottom right": (192, 192)}


def _rows(held_out: bool, pictures: int) -> list[dict[str, Any]]:
    """A question for each corner of each picture. No held-out arrangement of colours is trained on."""
    chance, rows = random.Random(0), []
    arrangements = list(itertools.permutations(COLOURS, len(CORNERS)))
    chance.shuffle(arrangements)
    for colours in arrangements[-pictures:] if held_out else arrangements[:pictures]:
        image = Image.new("RGB", (256, 256), "white")
        for (corner, centre), colour in zip(CORNERS.items(), colours, strict=True):
            circle, sides = (centre, chance.randint(36, 56)), chance.choice([3, 4, 6, 32])
            ImageDraw.Draw(image).regular_polygon(circle, sides, fill=colour)
            asked = {"role": "user", "content": f"What color is the {corner} shape?"}
            begun = {"role": "assistant", "content": f"The {corner} shape is"}
            rows.append({"image": image, "prompt": [asked, begun], "answer": colour})
    return rows


def training_pictures() -> list[dict[str, Any]]:
    return _rows(held_out=False, pictures=32)


def held_out_pictures() -> list[dict[str, Any]]:
    return _rows(held_out=True, pictures=16)


def score(completion: str, answer: str) -> bool:
    """Whether the right colour is the only one named."""
    return [colour for colour in COLOURS if colour in completion.lower()] == [answer]
