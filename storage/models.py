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
            raise InputError(f"model.name: {name} {_why_not(error)}") from None
    if not (folder / "config.json").is_file() or not any(folder.glob("model*.safetensors")):
        raise InputError(f"model.name: {name} is not a Hugging Face model with config.json and safetensors weights")
    return folder


def _download(name: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download, try_to_load_from_cache
    from huggingface_hub.utils import disable_progress_bars

    cached = isinstance(try_to_load_from_cache(name, "config.json", revision=revision), str)
    with disable_progress_bars() if cached else nullcontext():
        return Path(snapshot_download(name, revision=revision, allow_patterns=_WANTED, ignore_patterns="*/*"))


def _why_not(error: Exception) -> str:
    """What is wrong with a hub id that could not be downloaded, and what to do."""
    from huggingface_hub import constants, errors

    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
    status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else None
    said = next((line for line in str(cause).splitlines() if line.strip()), type(cause).__name__)
    log_in = "log in with `hf auth login` or set HF_TOKEN, on every machine of the run"
    if isinstance(cause, errors.GatedRepoError):
        return f"is a gated model. Accept its terms on its page at {constants.ENDPOINT}, and {log_in}"
    if status == 401:
        # To a stranger, the hub gives the same answer for a private model as for none.
        return f"is not a folder, and is private or is not on the hub. Check the name, or {log_in}"
    if status == 403:
        return f"was refused by the hub ({said}). With a token that may read it, {log_in}"
    if isinstance(cause, errors.RepositoryNotFoundError | errors.HFValidationError):
        return "is neither a folder nor a model on the hub. Check the name, and that your account may see that model"
    if isinstance(cause, errors.OfflineModeIsEnabled):
        return "is not a folder and is not in the cache, and HF_HUB_OFFLINE forbids downloading it"
    if isinstance(error, errors.LocalEntryNotFoundError):
        return f"is not a folder, and the hub cannot be reached ({said}). Check the network, or name a local folder"
    return f"could not be downloaded ({said})"
