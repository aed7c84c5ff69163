"""Which of the user's files an import means."""

import os
import stat
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path

from rollout.code import libraries
from rollout.code.syntax import ANY, Source

INIT = "__init__.py"
_MAX_PARSED_BYTES = 1 << 20
_LEVELS = 4
"""How far above a file its project's folder may be."""


def module_in(folder: Path, name: str) -> Path | None:
    """The package, the file or else the namespace package that is called `name`."""
    package, file = folder / name, folder / f"{name}.py"
    if os.path.isfile(file) and not os.path.isfile(package / INIT):
        return file
    return package if os.path.isdir(package) else None


def file_of(module: Path) -> Path | None:
    """A namespace package has none."""
    file = module / INIT if os.path.isdir(module) else module
    return file if os.path.isfile(file) else None


def outermost(module: Path) -> Path:
    """The top-level package of which `module` is part, as far as `__init__.py` files tell."""
    return [module, *takewhile(lambda folder: os.path.isfile(folder / INIT), module.parents)][-1]


def with_src(folder: Path) -> list[Path]:
    return [folder, folder / "src"]


def folders_above(file: Path) -> list[Path]:
    """The folders that hold `file` and may be its project's. One that is shared, as /tmp is, is nobody's project."""
    return [file.parent, *takewhile(lambda each: not each.stat().st_mode & stat.S_ISVTX, file.parents[1:_LEVELS])]


def project_folders(file: Path) -> list[Path]:
    """Where the project that holds `file` has its top-level modules: beside its recipe, pyproject.toml or .git."""
    for folder in folders_above(outermost(file)):
        if any(os.path.exists(folder / name) for name in (".git", "setup.py")) or any(folder.glob("*.toml")):
            return with_src(folder)
    return []


def find(name: str, taken: Collection[str], first: Sequence[Path], importer: Path | None = None) -> list[Path]:
    """The user's top-level module `name`, or the parts of that namespace package. Nothing, if a library is meant.

    The `first` folders come before the libraries, as a script's folder does. Where several modules have the name, it
    is the first of them that defines what the `importer` has `taken` from it.
    """
    is_library, names = libraries.is_library(name), set(taken) - {ANY}

    def own(folders: Iterable[Path]) -> list[Path]:
        found = dict.fromkeys(module_in(folder, name) for folder in folders)
        return [
            path for path in found if path and not (libraries.is_installed(path) or (is_library and path == importer))
        ]

    def fits(module: Path) -> bool:
        return bool(file_of(module) or names) and all(_defines(module, each) for each in names)

    before = own(first)
    after = own([*([importer.parent, *project_folders(importer)] if importer else []), *with_src(Path.cwd())])
    if not is_library:
        after += libraries.locate(name)
    elif after and all(_library_defines(name, each) for each in names):
        after = []
    found = list(dict.fromkeys(before + after))
    if len(found) == 1 and file_of(found[0]) and not is_library:
        return found
    if best := next(filter(fits, found), None):
        return [best]
    if is_library:
        return []
    parts = [path for path in found if not file_of(path) and any(n == ANY or _defines(path, n) for n in taken)]
    return parts or [path for path in found if file_of(path)][:1]


def descend(module: Path, parts: Sequence[str]) -> list[Path]:
    """`module`, and the module inside it for each of `parts`, as far as there is one."""
    found = [module]
    for part in parts:
        if not (found[-1].is_dir() and (inner := module_in(found[-1], part))):
            break
        found.append(inner)
    return found


def has_module(folder: Path, target: str) -> bool:
    """Whether `package.module` or `sub/package.module` is in `folder`, or in its src folder."""
    inner, _, name = target.rpartition("/")
    found = (descend(root, name.split("."))[1:] for root in with_src(folder / inner))
    return any(len(modules) > name.count(".") and file_of(modules[-1]) for modules in found)


def modules_below(folder: Path) -> Iterator[Path]:
    """The Python files in `folder` and in the folders that it holds."""
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if name.isidentifier() and not is_foreign(Path(parent, name)))
        yield from (Path(parent, name) for name in sorted(files) if name.endswith(".py") and name[0] != ".")


def is_foreign(folder: Path) -> bool:
    """Whether `folder` is a virtual environment, a run or a cache, and so is no part of a project."""
    marked = any(os.path.exists(folder / name) for name in ("pyvenv.cfg", "conda-meta", "run.json"))
    return marked or folder.name in ("__pycache__", "node_modules", "site-packages")


def _defines(module: Path, name: str) -> bool:
    if module.is_dir() and module_in(module, name):
        return True
    file = file_of(module)
    if not file or file.stat().st_size > _MAX_PARSED_BYTES or not os.access(file, os.R_OK):
        return bool(file)
    return Source(file.read_text(encoding="utf-8-sig", errors="replace")).defines(name)


def _library_defines(library: str, name: str) -> bool:
    places = libraries.locate(library)
    return not places or any(_defines(path, name) if path.is_dir() or path.suffix == ".py" else True for path in places)
