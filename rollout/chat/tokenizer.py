"""A model's tokenizer."""

from collections.abc import Sequence
from typing import Any

from storage.errors import InputError


def load_tokenizer(folder: str) -> tuple[Any, Any]:
    """The config and the tokenizer of a Hugging Face folder or hub id."""
    from transformers import AutoConfig, AutoTokenizer

    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        # Where mistral_common is installed, a folder with tekken.json would give a class that has no chat template.
        tokenizer = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False, mistral_format=False)
    except Exception as error:  # The tokenizers library raises plain Exception.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot load the config and tokenizer of {folder}: {reason}") from None
    # With no files to read, transformers makes a tokenizer that has only its special tokens.
    if set(tokenizer.encode("a", add_special_tokens=False)) <= set(tokenizer.all_special_ids):
        raise InputError(f"{folder} has no tokenizer; save one there with save_pretrained")
    return config, tokenizer


def decode(tokenizer: Any, newline: list[int], ids: Sequence[int]) -> str:
    """The text of ids from the middle of a sequence. SentencePiece keeps a leading space only behind other ids."""
    before, text = tokenizer.decode([newline, [*newline, *ids]], clean_up_tokenization_spaces=False)
    return text[len(before) :]
