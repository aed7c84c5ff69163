"""The names that a model's weights have in its checkpoint, which are their names everywhere outside the model.

transformers renames weights as it loads them, and fuses a layer's experts into one tensor.
"""

import re
from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from rollout.model.loading import text_model, towers
from storage.errors import InputError
from storage.models import weight_files

_EXPERT = re.compile(r"\.experts\.(\d+)\.")


@dataclass(frozen=True)
class Part:
    """Weights that are converted together: a layer's, or one by itself."""

    own: list[str]
    stored: list[str]
    only_renamed: bool
    """If so, the two lists are in the same order."""
    like: dict[str, Tensor]
    """The shape and type of each of `own`, as it was loaded."""


class Names:
    """Owns the map between the text weights of a model that has just been loaded and the tensors of its folder."""

    def __init__(self, model: Any, folder: str) -> None:
        self.source = homes(weight_files(Path(folder)))
        """The file of each tensor in the folder."""
        conversions, self._prefix = model._weight_conversions or [], f"{model.base_model_prefix}."
        self._saving = SimpleNamespace(config=model.config, _weight_conversions=conversions)
        # transformers has a function only for saving, which undoes each conversion. Undoing these does them.
        reverse = [SimpleNamespace(reverse_transform=partial(deepcopy, each)) for each in reversed(conversions)]
        self._loading = SimpleNamespace(config=model.config, _weight_conversions=reverse)
        self.parts: list[Part] = []
        self.tied: dict[str, str] = {}
        """Where the folder has a tied weight twice: the first stored name, by the second."""
        self.towers = tuple(f"{name}." for name in towers(model))
        is_whole = text_model(model.base_model) is not None
        self._is_text_half = not is_whole and any(name.startswith("model.language_model.") for name in self.source)
        layers, first = dict[str, Any](), dict[int, str]()
        for name, tensor in model.state_dict(keep_vars=True).items():
            if name.startswith(self.towers):
                continue
            if first.setdefault(id(tensor), name) == name:
                layers.setdefault(re.sub(r"(\.\d+)\..*", r"\1", name), {})[name] = tensor.detach().to("meta")
            elif (second := self._stored_name(name)) in self.source:
                self.tied[second] = self._stored_name(first[id(tensor)])
        for own in layers.values():
            stored = self._convert(own)
            if lacking := stored.keys() - self.source.keys() - set(self.tied.values()):
                raise InputError(f"model.name: {min(lacking)} would have no place in an export of {folder}")
            same = {id(tensor): name for name, tensor in stored.items()}
            only_renamed = same.keys() == set(map(id, own.values()))
            names = [same[id(tensor)] for tensor in own.values()] if only_renamed else list(stored)
            self.parts.append(Part(list(own), names, only_renamed, own))

    def to_stored(self, part: Part, own: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if part.only_renamed:
            return dict(zip(part.stored, map(own.__getitem__, part.own), strict=True))
        return self._convert(own)

    def to_own(self, part: Part, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if part.only_renamed:
            return dict(zip(part.own, map(stored.__getitem__, part.stored), strict=True))
        return revert_weight_conversion(self._loading, dict(stored))

    def read(self, part: Part, share: Callable[[int], range] = range, whole: Container[str] = ()) -> dict[str, Tensor]:
        """A part's starting values by their own names: the rows `share(n)` of n, unless a tensor is wanted `whole`."""
        numbers = {name: int(found[1]) for name in part.stored if (found := _EXPERT.search(name))}
        stacks = [name for name in part.own if ".experts." in name and not _EXPERT.search(name) and name not in whole]
        count = len(set(numbers.values()))
        # A row of a stack is one expert, so the others need be neither read nor fused.
        by_expert = bool(stacks) and all(len(part.like[name]) == count for name in stacks)
        wanted = [name for name in part.stored if not by_expert or name not in numbers or numbers[name] in share(count)]
        own, values = self.to_own(part, self.stored(wanted)), {}
        for name, like in part.like.items():
            if by_expert and name in stacks:
                tensor = own[name] if share(count) else torch.empty(0, *like.shape[1:])
            elif name in whole or not like.ndim:
                tensor = own[name]
            else:
                rows = share(len(like))
                tensor = own[name][rows.start : rows.stop]
            values[name] = tensor.to(like.dtype)
        return values

    def stored(self, names: Iterable[str]) -> dict[str, Tensor]:
        """Tensors of the folder, which are mapped and not read. One that is tied may be there under its other name."""
        other = {first: second for second, first in self.tied.items() if first not in self.source}
        with ExitStack() as stack:
            opened = cache(lambda file: stack.enter_context(safe_open(file, "pt")))
            return {name: opened(self.source[kept := other.get(name, name)]).get_tensor(kept) for name in names}

    def adapter_name(self, name: str) -> str:
        """peft names a layer by its path in the checkpoint's own class, of which we may have loaded only a half."""
        return re.sub(r"^model\.", "model.language_model.", name) if self._is_text_half else name

    def _stored_name(self, name: str) -> str:
        return next(iter(self._convert({name: Tensor()})))

    def _convert(self, own: Mapping[str, Tensor]) -> dict[str, Tensor]:
        stored = revert_weight_conversion(self._saving, dict(own)) if self._saving._weight_conversions else own
        # GPT-2's checkpoint, for one, is that of the bare body.
        return {name if name in self.source else name.removeprefix(self._prefix): t for name, t in stored.items()}


def homes(files: list[Path]) -> dict[str, Path]:
    """The file of each tensor in `files`."""
    found: dict[str, Path] = {}
    for file in files:
        with safe_open(file, "pt") as tensors:
            found |= dict.fromkeys(tensors.keys(), file)
    return found
