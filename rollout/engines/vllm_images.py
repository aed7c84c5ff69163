"""Prompts with images, as vLLM's engine takes them."""

from collections import OrderedDict
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig
from vllm.inputs import mm_input, tokens_input
from vllm.multimodal.inputs import MultiModalKwargsItems, PlaceholderRange

from rollout.engines.config import EngineSetup
from rollout.images import ids
from rollout.images.processor import Processor
from storage.errors import InputError
from storage.images import Image

KEPT = 16


class Prompts:
    """vLLM would look for its placeholder in the ids, and a model can sample that. So it is told the places."""

    def __init__(self, llm: Any, setup: EngineSetup) -> None:
        self._llm, self._sees = llm, setup.vision is not None
        self._processor = Processor(setup.folder, AutoConfig.from_pretrained(setup.folder), setup.image_args)
        self._kept: OrderedDict[str, tuple[Any, int]] = OrderedDict()

    def of(self, tokens: list[int]) -> Any:
        if not (found := list(ids.showings(tokens))):
            return tokens_input(tokens)
        if not self._sees:
            raise InputError('vLLM was started for text alone, since the data has no images: set model.vision="frozen"')
        items, ranges = [], []
        for image, places in found:
            item, count = self._processed(image)
            if count != len(places):
                raise InputError(f"vLLM makes {count} tokens of an image that has {len(places)} in its row")
            is_embed = torch.as_tensor(np.isin(np.arange(places[0], places[-1] + 1), places))
            ranges.append(PlaceholderRange(int(places[0]), len(is_embed), None if is_embed.all() else is_embed))
            items.append(item)
        plain = [self._processor.token if token < 0 else token for token in tokens]
        hashes = [image.id for image, _ in found]
        return mm_input(plain, MultiModalKwargsItems({"image": items}), {"image": hashes}, {"image": ranges})

    def _processed(self, image: Image) -> tuple[Any, int]:
        """Its tensors, and the number of its tokens. A group's episodes all ask for the same."""
        if image.id not in self._kept:
            alone = {"prompt": self._processor.placeholder, "multi_modal_data": {"image": [image.open()]}}
            (found,) = self._llm.renderer.render_cmpl([alone])
            self._kept[image.id] = found["mm_kwargs"]["image"][0], found["mm_placeholders"]["image"][0].get_num_embeds()
            if len(self._kept) > KEPT:
                self._kept.popitem(last=False)
        return self._kept[image.id]
