"""Hugging Face models on this worker's device."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.utils import logging

from storage.errors import InputError


def device_for(gpus: tuple[str, ...]) -> torch.device:
    """A worker's own GPU is always its first."""
    if gpus and not torch.cuda.is_available():
        raise InputError(
            f"this worker was given a GPU, and torch {torch.__version__} cannot use it. "
            "Install a CUDA build of torch, or set CUDA_VISIBLE_DEVICES= to run on the CPU"
        )
    return torch.device("cuda", 0) if gpus else torch.device("cpu")


def compute_dtype(name: str, device: torch.device) -> torch.dtype:
    return getattr(torch, name) if name != "auto" else torch.bfloat16 if device.type == "cuda" else torch.float32


def load_model(folder: str, dtype: torch.dtype | str, auto: Any = AutoModelForCausalLM) -> Any:
    """The model in `folder`, on the CPU, with dropout off. In its stored dtype it is only mapped, not read."""
    logging.disable_progress_bar()
    try:
        if type(config := AutoConfig.from_pretrained(folder)) not in auto._model_mapping:
            auto = AutoModelForImageTextToText
        # Some versions of transformers would choose SDPA, which leaves Gemma 2's cap out without a word.
        capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
        options = {"attn_implementation": "eager"} if capped else {}
        model, report = auto.from_pretrained(folder, dtype=dtype, output_loading_info=True, **options)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"model.name: {folder} does not load as a causal language model: {cause}") from None
    if report["missing_keys"]:
        raise InputError(f"model.name: {folder} has no weights for {min(report['missing_keys'])}")
    return model.eval()


def towers(model: Any) -> list[str]:
    """The modules of a multimodal model that text never passes through, such as its vision tower."""
    body = model.base_model
    if model.config.get_text_config() is model.config or not hasattr(body, "language_model"):
        return []
    return [f"{model.base_model_prefix}.{name}" for name, _ in body.named_children() if name != "language_model"]


def without_towers(model: Any) -> Any:
    for name in towers(model):
        setattr(model.base_model, name.rpartition(".")[2], None)
    return model
