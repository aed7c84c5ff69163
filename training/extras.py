"""Rollbook's optional dependencies."""

import importlib.util

from storage.errors import InputError


def require(module: str, wanted_by: str, extra: str) -> None:
    """Raise InputError unless `module` is installed. `wanted_by` is the setting that needs it."""
    if importlib.util.find_spec(module) is None:
        raise InputError(
            f"{wanted_by} needs {module}, which is not installed: install Rollbook with the [{extra}] extra"
        )
