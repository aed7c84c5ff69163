"""Images as data sets have them."""

import io
import json
import struct
import time
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from rollout.code import Code
from rollout.data.config import DataConfig
from rollout.data.demonstrations import Demonstrations
from rollout.data.prompts import Prompts
from rollout.rewards.functions import Call, Function, Sample
from storage import images
from storage.errors import InputError
from tests.seeing import data_url, picture, png

ONE, TWO = picture(0), picture(1)
TEXT, SLOT = {"type": "text", "text": "What?"}, {"type": "image"}


def user(content):
    return [{"role": "user", "content": content}]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    """The data and its pictures are not in the working directory."""
    monkeypatch.chdir(tmp_path)
    Path("data/pics").mkdir(parents=True)
    Path("data/pics/é [1].png").write_bytes(ONE.data)
    Path("data/two.PNG").write_bytes(TWO.data)


def saved(rows, suffix="jsonl"):
    path, frame = f"data/rows.{suffix}", pd.DataFrame(rows)
    if suffix == "jsonl":
        Path(path).write_text("\n".join(map(json.dumps, rows)))
    else:
        getattr(frame, f"to_{suffix}")(path, index=False)
    return path


def load(source, code=None, **settings):
    config = DataConfig(train=source, **settings)
    return Prompts(config.train, config, code or Code())


LAYOUTS = {
    "Hugging Face": ("parquet", {"question": "What?", "image": {"bytes": ONE.data, "path": "gone.png"}}),
    "bytes": ("parquet", {"question": "What?", "image": ONE.data}),
    "verl": ("parquet", {"prompt": user("<image>What?"), "images": [{"bytes": ONE.data, "path": None}]}),
    "verl's path": ("jsonl", {"prompt": user("<image>What?"), "images": [{"image": "pics/é [1].png"}]}),
    "TRL": ("parquet", {"prompt": user([SLOT, TEXT]), "images": [{"bytes": ONE.data}]}),
    "a path": ("jsonl", {"prompt": "What?", "image": "pics/é [1].png"}),
    "from Windows": ("csv", {"Prompt": "What?", "Image": "pics\\é [1].png"}),
    "from the working directory": ("jsonl", {"prompt": "What?", "images": ["data/pics/é [1].png"]}),
    "a data URL": ("jsonl", {"prompt": "What?", "image": data_url(ONE)}),
    "Qwen's part": ("jsonl", {"messages": user([SLOT | {"image": "pics/é [1].png"}, TEXT])}),
    "OpenAI's part": ("jsonl", {"messages": user([{"type": "image_url", "image_url": {"url": data_url(ONE)}}, TEXT])}),
    "parts as JSON": ("csv", {"messages": json.dumps(user([SLOT | {"path": "pics/é [1].png"}, TEXT]))}),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_same_prompt(name):
    suffix, row = LAYOUTS[name]
    prompt = load(saved([row], suffix))[0]
    assert (prompt.messages, prompt.images) == (user(f"{ONE}What?"), (ONE,))
    plain = load(saved([row], suffix), image_column="")[0]
    assert (plain.messages[0]["content"].removeprefix("<image>"), plain.images) == ("What?", ())


def test_a_saved_data_set_and_a_function_give_the_same_pixels():
    import datasets

    datasets.Dataset.from_dict({"prompt": ["What?"], "image": [ONE.open()]}).save_to_disk("saved")
    source = (
        "from PIL import Image\ndef rows(): return [{'prompt': 'What?', 'image': Image.open('data/pics/é [1].png')}]"
    )
    for prompt in (load("saved")[0], load("make.py:rows", Code({"make.py": source}))[0]):
        (image,) = prompt.images
        assert prompt.messages == user(f"{image}What?") and np.array_equal(image.open(), ONE.open())


def test_images_go_where_the_text_says_and_are_part_of_the_id():
    both = ["pics/é [1].png", "two.PNG"]
    rows = [{"prompt": "A <image> b <image>", "images": order} for order in (both, both[::-1], both)]
    found = load(saved([*rows, {"prompt": "None.", "images": []}, {"prompt": "An <image> tag.", "images": None}]))
    said = [f"A {ONE} b {TWO}", f"A {TWO} b {ONE}", f"A {ONE} b {TWO}", "None.", "An <image> tag."]
    assert [prompt.messages[0]["content"] for prompt in found] == said
    assert found[0].id == found[2].id != found[1].id


def test_another_column_and_a_column_of_other_things():
    path = saved([{"prompt": "What?", "photo": "two.PNG", "image": "python:3.12-slim"}])
    assert (load(path)[0].images, load(path)[0].row["image"]) == ((), "python:3.12-slim")
    assert load(path, image_column="photo")[0].messages == user(f"{TWO}What?")
    with pytest.raises(InputError, match="'foto' is not there"):
        load(path, image_column="foto")


def test_demonstrations_have_images_too():
    turns = [{"from": "human", "value": "<image>\nWhat?"}, {"from": "gpt", "value": "Two."}]
    config = DataConfig(demonstrations=saved([{"conversations": turns, "image": "two.PNG"}]))
    prompt = Demonstrations(config.demonstrations, config, Code(), holdout=0)[0].prompt
    assert (prompt.messages, prompt.images) == (user(f"{TWO}\nWhat?"), (TWO,))


def claiming(width, height):
    """A PNG whose header says so. There is nothing to decode."""
    header = b"IHDR" + struct.pack(">II", width, height) + ONE.data[24:29]
    return ONE.data[:12] + header + struct.pack(">I", zlib.crc32(header)) + ONE.data[33:]


@pytest.mark.parametrize(
    "data, cause",
    [
        (ONE.data[: len(ONE.data) // 2], "the image is broken"),
        (png(0, 400, 400, "JPEG")[:900], "the image is broken"),
        (b"<html>Not found</html>", "is none of PNG"),
        (b"", "is none of PNG"),
        (None, "'bad.png' cannot be read"),
        (claiming(8000, 5001), "limit of 40,000,000 pixels: it is 8,000 by 5,001"),
        (claiming(10**6, 10**6), "limit of 40,000,000 pixels"),
        (ONE.data + bytes(images.MAX_BYTES), "limit of 32 MiB"),
    ],
    ids=range(8),
)
def test_a_bad_image_names_its_row_at_once(data, cause):
    if data is not None:
        Path("data/bad.png").write_bytes(data)
    started = time.process_time()
    with pytest.raises(InputError, match=f"rows.jsonl, line 2: .*{cause}"):
        load(saved([{"prompt": "What?", "image": name} for name in ("two.PNG", "bad.png")]))
    assert time.process_time() - started < 2


def test_more_places_than_images_names_the_row():
    with pytest.raises(InputError, match=r"line 1: the row has 1 image\(s\), and its text has 2 place"):
        load(saved([{"prompt": "<image><image>", "image": "two.PNG"}]))


def test_a_picture_is_seen_as_a_viewer_shows_it():
    def opened(picture, kind="PNG", **options):
        picture.save(file := io.BytesIO(), kind, **options)
        image = images.checked(file.getvalue())
        assert images.size_of(image) == image.open().size
        return image.open()

    (exif := Image.Exif())[0x0112] = 6
    assert opened(ONE.open(), "JPEG", exif=exif).size == (50, 70)
    assert opened(Image.new("RGBA", (2, 2))).getpixel((0, 0)) == (255, 255, 255)
    assert opened(Image.new("I;16", (2, 2), 257 * 100)).getpixel((0, 0)) == (100, 100, 100)
    assert opened(Image.new("CMYK", (2, 2), (0, 255, 255, 0)), "TIFF").getpixel((0, 0)) == (255, 0, 0)


def test_a_reward_that_names_the_column_gets_pillows_images():
    rows = [{"prompt": "What?", "image": "two.PNG", "images": ["pics/é [1].png"]}]
    sample = Sample(load(saved(rows))[0], "", [], user(""), "stop")
    own = Call(Function("f", lambda completion, image, images: 0), [sample], 0, 0).arguments()
    assert (own["image"], own["images"]) == (TWO.open(), [ONE.open()])
    assert Call(Function("f", lambda prompts, image: 0), [sample], 0, 0).arguments()["image"] == [TWO.open()]
