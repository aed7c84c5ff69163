"""Which modules are installed libraries, and so are only recorded by version."""

import importlib.metadata
import re
import sys
import sysconfig
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

ROLLBOOK = ("storage", "dataflow", "rollout", "training")
PACKAGES = ("rollbook", "torch", "transformers", "tokenizers", "dask", "pyarrow", "zarr", "numpy", "vllm", "peft")
"""What Rollbook itself runs on. These are libraries even in an editable install."""


def locate(name: str) -> list[Path]:
    """The file or folders from which this process would import the top-level `name`, if no project were loaded."""
    for finder in sys.meta_path:
        if not hasattr(finder, "serves_projects") and hasattr(finder, "find_spec"):
            with suppress(ImportError, ValueError):
                if spec := finder.find_spec(name, None):
                    places = spec.submodule_search_locations or ([str(spec.origin)] if spec.has_location else [])
                    return [Path(place).absolute() for place in places]
    return []


def is_library(name: str) -> bool:
    """Whether the top-level `name` is that of an installed library, the standard library or Rollbook."""
    if name in sys.stdlib_module_names or name in ROLLBOOK:
        return True
    return any(name in PACKAGES or is_installed(path) for path in locate(name))


def is_installed(path: Path) -> bool:
    """Whether the top-level module or package at `path` belongs to a library."""
    return (
        not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
        or path.is_relative_to(sysconfig.get_path("stdlib"))
        or (path.name in ROLLBOOK and all((path.parent / name).is_dir() for name in ROLLBOOK))
        # A compiled module, or one in an archive, has no text to send.
        or not (path.is_dir() or (path.suffix == ".py" and path.is_file()))
        or bool(_distributions(path))
    )


def versions(names: Iterable[str]) -> dict[str, str]:
    """The version of each distribution that provides one of the top-level modules `names`."""
    found: dict[str, str] = {}
    for name in sorted(set(names) - sys.stdlib_module_names - {*ROLLBOOK, *PACKAGES}):
        if name.isidentifier():
            own = [each for path in locate(name) for each in _distributions(path)]
            found |= {each.name: each.version for each in own or importlib.metadata.distributions(name=name)}
    return found


def _distributions(path: Path) -> list[importlib.metadata.Distribution]:
    """Those that installed `path`. An editable install lists none of its project's files."""
    listed = re.compile(rf"^{re.escape(path.name)}[/,]", re.MULTILINE)
    for name in (path.stem, None):
        beside = importlib.metadata.distributions(name=name, path=[str(path.parent)])
        if found := [each for each in beside if listed.search(each.read_text("RECORD") or "")]:
            return found
    return []
