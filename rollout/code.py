"""Users' Python files: read once in the driver, and run from that copy in every process."""

import hashlib
import linecache
import sys
import threading
import traceback
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import Any

from storage.errors import InputError

_IMPORTING = threading.RLock()


def is_code(spec: str) -> bool:
    """Whether `spec` has the form `file.py:name`."""
    path, _, name = spec.rpartition(":")
    return path.endswith(".py") and name.isidentifier()


def user_traceback(error: BaseException) -> str:
    """The traceback of `error` without Rollbook's own leading frames."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith("rollout."):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


@dataclass(frozen=True)
class Code:
    """The text of the user's files, by path. It travels to the workers and is recorded in the run."""

    files: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, specs: Iterable[str]) -> "Code":
        """Read the files behind those `specs` that have the form `file.py:name`."""
        files = {}
        for path in (spec.rpartition(":")[0] for spec in specs if is_code(spec)):
            try:
                files[path] = decode_source(Path(path).expanduser().read_bytes())
            except OSError as error:
                raise InputError(f"{path}: {error.strerror}") from None
            except (SyntaxError, UnicodeDecodeError) as error:
                raise InputError(f"{path} is not UTF-8 text: {error}") from None
        return cls(files)

    def load(self, spec: str) -> Any:
        """The function or class that `file.py:name` names. A file is run once in each process."""
        if not is_code(spec):
            raise InputError(f"{spec!r} should name a file and something in it, as in my.py:name")
        path, _, name = spec.rpartition(":")
        module = self._module(path)
        if not callable(getattr(module, name, None)):
            own = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
            raise InputError(f"{path} has no function or class {name!r}; it defines: {', '.join(own) or 'nothing'}")
        return getattr(module, name)

    def _module(self, path: str) -> ModuleType:
        source = self.files[path]
        name = "_rollbook_user_" + hashlib.sha256(f"{path}\n{source}".encode()).hexdigest()[:16]
        with _IMPORTING:
            if name not in sys.modules:
                module = sys.modules[name] = ModuleType(name)
                module.__file__ = path
                # Tracebacks show the shipped text, also where the file is absent or has been edited since.
                linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
                try:
                    exec(compile(source, path, "exec"), vars(module))
                except (Exception, SystemExit) as error:
                    del sys.modules[name]
                    lines = [row.lineno for row in traceback.extract_tb(error.__traceback__) if row.filename == path]
                    where = f"{path}, line {lines[-1]}" if lines else path
                    raise InputError(f"{where} does not import: {type(error).__name__}: {error}") from None
            return sys.modules[name]
