"""The small files that a project's code opens beside itself, such as `Path(__file__).parent / "schema.sql"`."""

import base64
import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path

from rollout.code import search
from rollout.code.syntax import ANY, Source

MAX_BYTES = 4 << 20
MAX_FILES = 1000
_SECRET = re.compile(
    r"^\.|^id_(rsa|dsa|ecdsa|ed25519)|\.(env|pem|key|p12|pfx)(\.|$)"
    r"|^client_secret|(?<![a-z])(secrets?|credentials?|passwords?|token|api[-_]?keys?)(\.|$)",
    re.IGNORECASE,
)


def may_be_secret(path: Path) -> bool:
    return bool(_SECRET.search(path.name))


class DataFiles:
    """Owns the files that the strings in `sources` name, from the last source back, while they fit the limit."""

    def __init__(self, sources: Mapping[Path, Source]) -> None:
        self.texts: dict[Path, str] = {}
        self.encodings: dict[Path, str] = {}
        self.named_by: dict[Path, set[Path]] = defaultdict(set)
        self.left_out: dict[Path, str] = {}
        self._modules, self._room = sources.keys(), MAX_BYTES
        # One module often works out the project's folder for the others.
        anchors = [file for file, source in sources.items() if source.finds_files]
        above = {folder: None for file in anchors for folder in _folders_above(file)}
        for file, source in reversed(list(sources.items())) if anchors else ():
            self._add_named(file, source.paths(), list(dict.fromkeys(each.parent for each in [file, *anchors])), above)

    def _add_named(self, file: Path, patterns: list[str], near: list[Path], above: Iterable[Path]) -> None:
        """A folder that is named is searched too. It is taken whole if nothing inside it is named."""
        folders, matched, far = list[Path](), set[Path](), [folder for folder in above if folder not in near]
        bases = near + far
        for base in bases:
            # Far from the code, `*.json` would match files that have nothing to do with it.
            for pattern in (each for each in patterns if not (base in far and each.startswith(ANY))):
                found = [path for path in islice(_matches(base, pattern), MAX_FILES + 1) if path != file]
                matched.update(found)
                self._add(file, [path for path in found if path.is_file()], base / pattern)
                for folder in found:
                    if folder.is_dir() and folder not in bases and len(bases) < MAX_FILES:
                        bases.append(folder)
                        folders.append(folder)
        for folder in folders:
            if not any(folder in path.parents for path in [*matched, file]):
                self._add(file, list(islice(_files_below(folder), MAX_FILES + 1)), folder)

    def _add(self, file: Path, paths: list[Path], label: Path) -> None:
        """Take all of `paths` or none, so that no worker sees half of a folder."""
        fresh = [path for path in paths if path not in self.texts and path not in self._modules]
        fresh = [path for path in fresh if path.suffix not in (".log", ".pyc")]
        if len(fresh) + len(self.texts) > MAX_FILES or sum(path.stat().st_size for path in fresh) > self._room:
            self.left_out[label] = f"past the limit of {MAX_BYTES >> 20} MiB or {MAX_FILES:,} files"
            return
        for path in fresh:
            self._read(path, may_be_secret(path) or may_be_secret(path.resolve()))
        self.named_by[file].update(path for path in paths if path in self.texts or path in self._modules)

    def _read(self, path: Path, is_secret: bool) -> None:
        try:
            content = b"" if is_secret else path.read_bytes()
        except OSError as error:
            self.left_out[path] = str(error.strerror)
            return
        if is_secret or b"PRIVATE KEY-----" in content:
            self.left_out[path] = "it may hold a secret"
            return
        self._room -= len(content)
        text = content.decode(errors="replace")
        is_text = "\0" not in text and text.encode() == content
        self.texts[path] = text if is_text else base64.b64encode(content).decode()
        self.encodings[path] = "utf-8" if is_text else "base64"


def _folders_above(file: Path) -> Iterable[Path]:
    """From above the folder of `file` up to that of its project, or else to the one that holds its package."""
    package = search.outermost(file)
    project = [*search.project_folders(file)[:1], Path.cwd()]
    top = next((folder for folder in project if folder in search.folders_above(package)), package.parent)
    return file.parents[1 : file.parents.index(top) + 1]


def _matches(base: Path, pattern: str) -> Iterator[Path]:
    if os.path.isabs(pattern):
        return
    start, is_recursive, rest = pattern.partition("**")
    if is_recursive:
        found: Iterable[Path] = (path for path in _files_below(base / start) if path.match(rest.lstrip("/") or ANY))
    else:
        found = (base / match for match in sorted(islice(glob.iglob(pattern, root_dir=base), MAX_FILES + 1)))
    for path in (Path(os.path.abspath(each)) for each in found):
        between = [each for each in (path, *path.parents) if not base.is_relative_to(each)]
        if not any(search.is_foreign(each) or (each.is_dir() and may_be_secret(each)) for each in between):
            yield path


def _files_below(folder: Path) -> Iterator[Path]:
    for parent, folders, files in islice(os.walk(folder), 10 * MAX_FILES):
        inner = (Path(parent, name) for name in sorted(folders))
        folders[:] = [path.name for path in inner if not (search.is_foreign(path) or may_be_secret(path))]
        yield from (Path(parent, name) for name in sorted(files) if name[0] != "." and Path(parent, name).is_file())
