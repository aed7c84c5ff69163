"""Merges a PEFT adapter into its base model."""

import importlib.util
import tempfile
import warnings
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from rollout.model.loading import load_model
from rollout.model.names import homes
from storage.errors import InputError
from storage.models import ADAPTER, ADAPTER_CONFIG


def merge(base: Path, adapter: Path, out: Path) -> None:
    """In float32, since bfloat16 would round away much of what an adapter has learnt."""
    if importlib.util.find_spec("peft") is None:
        raise InputError(
            f"model.name: {adapter} is an adapter, which needs peft: install Rollbook with the [lora] extra"
        )
    import peft

    # An adapter of a multimodal model was trained on the whole of it, or on its text half with other names.
    whole = any(".language_model." in name for name in homes([adapter / ADAPTER]))
    with tempfile.TemporaryDirectory() as bare:
        # transformers would attach an adapter that lies beside the weights.
        for file in base.iterdir():
            if file.name not in (ADAPTER, ADAPTER_CONFIG):
                Path(bare, file.name).symlink_to(file.resolve())
        model = load_model(bare, torch.float32, AutoModelForImageTextToText if whole else AutoModelForCausalLM)
        try:
            with warnings.catch_warnings():
                # peft would go on with part of the adapter, or none of it.
                warnings.filterwarnings("error", "Found missing adapter keys")
                model = peft.PeftModel.from_pretrained(model, adapter, torch_device="cpu").merge_and_unload()
        except (ValueError, TypeError, KeyError, AttributeError, RuntimeError, UserWarning) as error:
            cause = " ".join(str(error).split())[:300]
            raise InputError(f"model.name: the adapter {adapter} cannot be merged into {base}: {cause}") from None
        model.save_pretrained(out)
