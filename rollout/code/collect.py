"""From the files and modules that a config names to all of the user's files that they need. Nothing is run."""

import importlib
import os
import re
import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from importlib.util import decode_source
from itertools import islice
from pathlib import Path

from rollout.code import libraries, search
from rollout.code.data_files import DataFiles, may_be_secret
from rollout.code.graph import Graph
from rollout.code.search import INIT
from rollout.code.syntax import ANY, Import, Source
from storage.errors import InputError

MAX_BYTES = 4 << 20
MAX_FILES = 1000


class Collector:
    """Owns what has been found so far. Paths are absolute until `graph` spells them."""

    def __init__(self, targets: Iterable[str]) -> None:
        self._texts: dict[Path, str] = {}
        self._sources: dict[Path, Source] = {}
        self._named: dict[str, Path] = {}
        self._installed: dict[str, str] = {}
        self._tops: dict[Path, str] = {}
        self._imports: dict[Path, dict[str, Path]] = defaultdict(dict)
        self._needs: dict[Path, set[Path]] = defaultdict(set)
        self._sizes: dict[Path, int] = {}
        self._queue: deque[Path] = deque()
        self._roots: list[Path] = []
        """The folders that Python would search first for the target in hand."""
        importlib.invalidate_caches()
        for target in targets:
            self._target = target
            (self._add_file if target.endswith(".py") else self._add_module)(target)
            self._follow_all()
        self._data = DataFiles(self._sources)
        self.left_out = {_shown(path): why for path, why in self._data.left_out.items()}

    def graph(self) -> Graph:
        here, data = Path.cwd(), self._data
        is_inside = all(path.is_relative_to(here) for path in [*self._tops, *self._texts, *data.texts])

        def spell(path: Path) -> str:
            return str(path.relative_to(here) if is_inside else path)

        needs = {path: sorted((self._needs[path] | data.named_by[path]) - {path}) for path in self._texts}
        return Graph(
            texts={spell(path): text for path, text in (self._texts | data.texts).items()},
            named={target: spell(path) for target, path in self._named.items()},
            installed=self._installed,
            tops={spell(path): name for path, name in self._tops.items()},
            imports={spell(path): {n: spell(top) for n, top in own.items()} for path, own in self._imports.items()},
            needs={spell(path): list(map(spell, own)) for path, own in needs.items() if own},
            data={spell(path): encoding for path, encoding in data.encodings.items()},
        )

    def _add_file(self, target: str) -> None:
        file = _absolute(Path(os.path.expanduser(target)))
        top = search.outermost(file)
        if top != file and libraries.is_library(top.name) and top in libraries.locate(top.name):
            parts = file.relative_to(top.parent).with_suffix("").parts
            if file.is_file() and any(each.level for each in Source(file.read_text(errors="replace")).imports()):
                self._installed[target] = ".".join(parts).removesuffix(".__init__")
                return
        self._roots, self._named[target] = [top.parent], file
        if file.is_symlink():
            self._roots.append(search.outermost(file.resolve()).parent)
        self._read(file, target)
        # As a script would, it runs without its package's __init__.py, unless an import reaches that.
        self._tops.setdefault(*((top, top.name) if file.name == INIT else (file, file.stem)))

    def _add_module(self, target: str) -> None:
        folder, _, name = target.rpartition("/")
        top, *rest = name.split(".")
        self._roots = search.with_src(_absolute(Path(os.path.expanduser(folder))))
        if top == "__main__":
            raise InputError(f"{target} is the running script or notebook, which workers lack: move the code to a file")
        for path in search.find(top, rest[:1], self._roots):
            modules = search.descend(path, rest)
            if len(modules) > len(rest) and (file := search.file_of(modules[-1])):
                self._tops.setdefault(path, top)
                self._named[target] = file
                self._read(file)
                return
        if folder or not libraries.is_library(top):
            raise InputError(
                f"there is no module {name} in {self._roots[0]}, in its src folder or on Python's path; "
                "install it, or name a file, as in my.py:name"
            )

    def _read(self, file: Path, shown: str | None = None) -> None:
        if file in self._texts:
            return
        try:
            self._sizes[file] = file.stat().st_size
            self._check_size()
            self._texts[file] = decode_source(file.read_bytes())
        except OSError as error:
            raise InputError(f"{shown or _shown(file)}: {error.strerror}") from None
        except (SyntaxError, UnicodeDecodeError) as error:
            raise InputError(f"{shown or _shown(file)} is not UTF-8 text: {error}") from None
        self._queue.append(file)

    def _check_size(self) -> None:
        if len(self._sizes) > MAX_FILES or sum(self._sizes.values()) > MAX_BYTES:
            largest = max(self._sizes, key=self._sizes.__getitem__)
            raise InputError(
                f"with {self._target}, your Python files pass the limit of {MAX_BYTES >> 20} MiB or {MAX_FILES:,} "
                f"files at {_shown(next(reversed(self._sizes)))}; the largest is {_shown(largest)}, of "
                f"{self._sizes[largest]:,} bytes. Import less, or install that code as a library, without -e"
            )

    def _follow_all(self) -> None:
        while self._queue:
            while self._queue:
                self._follow(self._queue.popleft())
            # A module runs after the __init__.py of each package around it, and its top may have been found late.
            folders = {folder for file in self._texts for folder in file.parents}
            for folder in sorted(folders):
                if any(each in self._tops for each in (folder, *folder.parents)) and os.path.isfile(folder / INIT):
                    self._read(folder / INIT)

    def _follow(self, file: Path) -> None:
        source = self._sources[file] = Source(self._texts[file])
        imports = source.imports()
        if Import(0, (ANY,)) in imports:
            imports += self._guesses(file)
        if file.name == INIT:
            # `__all__` and lazy packages name their modules in strings.
            imports += [Import.of(f".{name}") for name in source.strings() if re.fullmatch(r"\w[\w.]*", name)]
        absolute = defaultdict(list)
        for each in imports:
            if not each.level and each.top != ANY:
                absolute[each.top].append(each.parts[1:])
            elif 0 < each.level < len(file.parents):
                package = file.parents[each.level - 1]
                top = self._top_around(package)
                self._tops.setdefault(top, top.name)
                self._need(file, package, each.parts)
        added = [_absolute(up / path) for path in source.added_to_path() for up in search.folders_above(file)]
        self._roots += [folder for folder in added if folder not in self._roots]
        for name, wanted in absolute.items():
            around = [folder.parent for folder in file.parents if folder.name == name]
            first = [*self._roots, *around, *([search.outermost(file).parent] if file.with_name(INIT).exists() else [])]
            for top in search.find(name, {parts[0] for parts in wanted if parts}, first, file):
                self._tops.setdefault(top, name)
                self._imports[file].setdefault(name, top)
                for parts in wanted:
                    self._need(file, top, parts)

    def _guesses(self, file: Path) -> Iterator[Import]:
        """What `file` may mean when it computes a module's whole name: a neighbour, or what the project spells out."""
        if file.with_name(INIT).exists():
            yield Import(1, (ANY,))
        names = [path.stem for path in sorted(file.parent.glob("*.py")) if not may_be_secret(path)]
        names += self._sources[file].strings()
        names += [text for source in self._sources.values() for text in source.strings() if "." in text]
        for guess in (Import.of(name.partition(":")[0]) for name in names):
            is_name = guess.parts and not guess.level and all(map(str.isidentifier, guess.parts))
            if is_name and not guess.top.startswith("__") and not libraries.is_library(guess.top):
                yield guess

    def _top_around(self, package: Path) -> Path:
        """The top-level package of a relative import. That of a namespace package begins at a folder on the path."""
        top = search.outermost(package)
        if not os.path.isfile(top / INIT):
            roots = {*search.project_folders(top), *search.with_src(Path.cwd()), *map(_absolute, map(Path, sys.path))}
            for folder in (top, *top.parents):
                if not folder.name.isidentifier() or folder in roots:
                    break
                if folder.parent in roots:
                    return folder
        return top

    def _need(self, file: Path, start: Path, parts: Sequence[str]) -> None:
        modules = search.descend(start, parts)
        files = [found for found in map(search.file_of, modules) if found]
        if list(parts[len(modules) - 1 :]) == [ANY] and modules[-1].is_dir():
            below = (path for path in search.modules_below(modules[-1]) if not may_be_secret(path))
            files += islice(below, MAX_FILES + 1)
        for found in files:
            self._read(found)
        self._needs[file].update(files)


def _absolute(path: Path) -> Path:
    """`path` without `..`. Links are followed only where a `..` comes after them."""
    return Path(os.path.realpath(path.parent), path.name) if ".." in path.parts[:-1] else Path(os.path.abspath(path))


def _shown(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
