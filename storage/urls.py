"""A folder's URL: whole, so that another process opens the same folder, and without secrets, to be shown or stored."""

import re

from fsspec import AbstractFileSystem

# A name alone is harmless, as in abfs://container@account, but over HTTP a token may stand in its place.
_PASSWORD = re.compile(r"(https?://|://[^/:]*:)[^/]*(?=@)")
_SECRET_OPTION = re.compile(r"([?&][\w-]*(?:sig|signature|token|key|secret|password|credential)=)[^&]*", re.IGNORECASE)


def whole(given: str, fs: AbstractFileSystem, root: str) -> str:
    """The URL `given`, which fsspec has opened as `root` in `fs`, in its usual spelling if that loses nothing."""
    # fsspec moves a host, an account, options or a chain of file systems out of the path, and cannot put them back.
    if "::" not in given and given.partition("://")[2].strip("/") == root.strip("/"):
        return fs.unstrip_protocol(root)
    return re.sub(r"(?<=[^:/])/+$", "", given)


def without_secrets(url: str) -> str:
    return _SECRET_OPTION.sub(r"\1***", _PASSWORD.sub(r"\1***", url))


def below(url: str, path: str) -> str:
    """The URL of `path` within `url`, whose options stay at the end."""
    base, mark, options = url.partition("?") if re.match(r"\w+://.*\?\w+=", url) else (url, "", "")
    return f"{base}/{path}{mark}{options}"
