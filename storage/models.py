"""Where a model's files are: a folder, or the Hugging Face cache."""

from contextlib import nullcontext
from pathlib import Path

from storage.errors import InputError

# Weights in other formats, and whatever lies in subfolders, would only slow the download.
_WANTED = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja", "*.tiktoken"]


def model_folder(name: str, revision: str | None = None) -> Path:
    """The local folder of a model, which is downloaded if `name` is a hub id."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        if name.startswith((".", "/", "~")) or name.count("/") > 1:
            raise InputError(f"model.name: there is no folder {name}")
        try:
            folder = _download(name, revision)
        except Exception as error:
            cause = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
            raise InputError(f"model.name: {name} is neither a folder nor a model on the hub ({cause})") from None
    if not (folder / "config.json").is_file() or not any(folder.glob("model*.safetensors")):
        raise InputError(f"model.name: {name} is not a Hugging Face model with config.json and safetensors weights")
    return folder


def _download(name: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download, try_to_load_from_cache
    from huggingface_hub.utils import disable_progress_bars

    cached = isinstance(try_to_load_from_cache(name, "config.json", revision=revision), str)
    with disable_progress_bars() if cached else nullcontext():
        return Path(snapshot_download(name, revision=revision, allow_patterns=_WANTED, ignore_patterns="*/*"))
