"""Hugging Face models on this worker's device."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM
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


def load_model(folder: str, dtype: torch.dtype | str) -> Any:
    """The causal LM in `folder`, on the CPU, with dropout off. In its stored dtype it is only mapped, not read."""
    logging.disable_progress_bar()
    try:
        model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"model.name: {folder} does not load as a causal language model: {cause}") from None
    if report["missing_keys"]:
        raise InputError(f"model.name: {folder} has no weights for {min(report['missing_keys'])}")
    return model.eval()
