"""A model's own processor: how it spells an image in tokens, and the tensors that its vision tower takes."""

import json
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from rollout.images import ids
from storage.errors import InputError
from storage.images import Image, size_of

FAMILIES = ("idefics3", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "gemma3")
"""By model type. The first is SmolVLM's."""


class Spelling(NamedTuple):
    """What stands for an image in a sequence. The text around it is tokenised with its neighbours."""

    before: str
    ids: np.ndarray
    after: str


class Processor:
    """It loads nothing until it is given an image."""

    def __init__(self, folder: str, config: Any, arguments: dict[str, Any] | None = None) -> None:
        self._folder, self._config, self.arguments = folder, config, arguments or {}
        self._spelling_for = lru_cache(4096)(self._spell)

    @property
    def why_not(self) -> str | None:
        """Why the model cannot be given images, if it cannot."""
        if (kind := self._config.model_type) in FAMILIES:
            return None
        if hasattr(self._config, "vision_config"):
            return f"Rollbook cannot give images to a {kind} model yet, only to {', '.join(FAMILIES)}"
        return f"this {kind} model takes only text"

    @property
    def token(self) -> int | None:
        """The id that the model has for each token of an image."""
        return None if self.why_not else self._config.image_token_id

    @property
    def placeholder(self) -> str:
        """What a chat template writes for an image."""
        return str(self._own.image_token)

    def spelling(self, image: Image) -> Spelling:
        before, spelt, after = self._spelling_for(size_of(image))[0]
        (own := spelt.copy())[spelt == self.token] = ids.of(image, int(np.sum(spelt == self.token)))
        return Spelling(before, own, after)

    def grid(self, image: Image) -> tuple[int, int] | None:
        """The rows and columns of its tokens, if those are their positions."""
        return self._spelling_for(size_of(image))[1]

    def tensors(self, image: Image) -> dict[str, Any]:
        """Its pixels, and whatever else describes them."""
        found = self._process(image.open())
        return {
            name: found[name] for name in ("pixel_values", "pixel_attention_mask", "image_grid_thw") if name in found
        }

    def _spell(self, size: tuple[int, int]) -> tuple[Spelling, tuple[int, int] | None]:
        """Both depend on an image's size alone."""
        from PIL import Image

        found, grid = self._process(Image.new("RGB", size, "grey")), None
        spelt = found["input_ids"][0].numpy()
        first, last = np.flatnonzero(spelt == self.token)[[0, -1]]
        before, after = (self._own.tokenizer.decode(part.tolist()) for part in (spelt[:first], spelt[last + 1 :]))
        if "image_grid_thw" in found:
            grid = tuple((found["image_grid_thw"][0, 1:] // self._config.vision_config.spatial_merge_size).tolist())
        return Spelling(before, spelt[first : last + 1], after), grid

    def _process(self, picture: Any) -> Any:
        own, options = self._own, {"add_special_tokens": False, "return_tensors": "pt"}
        try:
            return own(text=[self.placeholder], images=[[picture]], images_kwargs=dict(self.arguments), **options)
        except (ValueError, TypeError, KeyError, ZeroDivisionError) as error:
            raise InputError(
                f"the model's processor refuses an image of {picture.width} by {picture.height}: {error}"
            ) from None

    @cached_property
    def _own(self) -> Any:
        from transformers.models.auto.processing_auto import PROCESSOR_MAPPING

        if self.why_not:
            raise InputError(f"there is an image, and {self.why_not}")
        try:
            # Pillow's backend, so that a machine with torchvision makes the same pixels.
            own = _without_video(PROCESSOR_MAPPING[type(self._config)]).from_pretrained(self._folder, backend="pil")
        except Exception as error:  # Its parts fail in many ways.
            reason = str(error).strip().partition("\n")[0]
            raise InputError(f"the image processor of {self._folder} does not load: {reason}") from None
        if unknown := sorted(self.arguments.keys() - own.image_processor.valid_kwargs.__annotations__.keys()):
            raise InputError(f"model.image_args: the model's image processor has no argument {json.dumps(unknown[0])}")
        return own


def _without_video(cls: Any) -> Any:
    """A processor's video part needs torchvision."""

    class ForImages(cls):
        @classmethod
        def get_attributes(cls) -> list[str]:
            return ["image_processor", "tokenizer"]

    return ForImages
