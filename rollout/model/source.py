"""From `model.name` to a folder of whole weights, and what is refused about it before any worker loads it."""

import hashlib
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from storage.errors import InputError
from storage.models import ADAPTER, ADAPTER_CONFIG, companions, model_folder, weight_files, weights_fingerprint


def starting_folder(name: str, revision: str | None = None, weights: bool = True) -> Path:
    """The model's own folder, or for a PEFT adapter that of the merged model, which each machine makes once.

    Without `weights`, none are downloaded or merged, and only the folder's config and tokenizer can be relied on.
    """
    folder = model_folder(name, revision, weights)
    if not (folder / ADAPTER_CONFIG).is_file():
        return folder
    from huggingface_hub import cached_assets_path
    from huggingface_hub.utils import WeakFileLock

    base = folder if weight_files(folder) else _base_of(folder, weights)
    digest = hashlib.sha256(weights_fingerprint(base).encode() if weights else b"")
    for file in (*[folder / ADAPTER] * weights, folder / ADAPTER_CONFIG, *companions(base), *companions(folder)):
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    merged = cached_assets_path("rollbook", "merged", "adapters") / digest.hexdigest()[:32]
    with WeakFileLock(merged.with_suffix(".lock")):
        if not merged.exists():
            _check_unquantised(name, base)
            with tempfile.TemporaryDirectory(dir=merged.parent) as scratch:
                out = Path(scratch, "model")
                if weights:
                    from rollout.model.merging import merge

                    merge(base, folder, out)
                else:
                    out.mkdir()
                    shutil.copyfile(base / "config.json", out / "config.json")
                # The adapter may have brought a tokenizer or a chat template of its own.
                for file in (*companions(base), *companions(folder)):
                    if file.name != "config.json":
                        shutil.copyfile(file, out / file.name)
                out.rename(merged)
    return merged


def check_model(name: str, folder: Path, tokenizer: Any) -> None:
    """Raise InputError if the model in `folder` cannot be trained, as far as that is known without its weights."""
    from transformers import AutoConfig
    from transformers.models.auto import modeling_auto

    _check_unquantised(name, folder)
    config = AutoConfig.from_pretrained(folder)
    known = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    if config.model_type not in known or config.is_encoder_decoder:
        raise InputError(f"model.name: {name} is a {config.model_type}, which is not a causal language model")
    rows = config.get_text_config().vocab_size
    # A special token does no harm if nothing writes it. Gemma 3's tokenizer has one for images, even with no tower.
    written = f"{tokenizer.chat_template} {tokenizer.bos_token} {tokenizer.eos_token}"
    idle = {n for n, token in tokenizer.added_tokens_decoder.items() if token.special and token.content not in written}
    if beyond := [(n, token) for token, n in tokenizer.get_vocab().items() if n >= rows and n not in idle]:
        number, token = min(beyond)
        raise InputError(
            f"model.name: the tokenizer of {name} does not fit its model. {token!r} has the id {number}, and the model "
            f"knows {rows} tokens. Save the model's own tokenizer there, or call resize_token_embeddings first"
        )


def _check_unquantised(name: str, folder: Path) -> None:
    config = _read(folder / "config.json")
    for own in (config, config.get("text_config") or {}):
        if settings := own.get("quantization_config"):
            method = settings.get("quant_method", "by an unnamed method")
            raise InputError(
                f"model.name: {name} is quantised ({method}), so it cannot be trained. "
                "Name its bfloat16 release, or dequantise it as docs/models.md shows"
            )


def _base_of(adapter: Path, weights: bool) -> Path:
    settings = _read(adapter / ADAPTER_CONFIG)
    try:
        name = settings.get("base_model_name_or_path") or "./unnamed"
        return starting_folder(name, settings.get("revision"), weights)
    except (InputError, RecursionError) as error:
        raise InputError(
            f"model.name: {adapter} is an adapter, and the base_model_name_or_path in its {ADAPTER_CONFIG} does not "
            f"lead to a model: {str(error).removeprefix('model.name: ')}"
        ) from None


def _read(file: Path) -> dict[str, Any]:
    try:
        return {**json.loads(file.read_bytes())}
    except (ValueError, TypeError) as error:
        raise InputError(f"model.name: {file} is not a JSON object: {error}") from None
