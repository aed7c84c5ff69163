"""Prompt in, scored group out. These names are what users' agents and environments meet."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rollout.agents.trajectory import LimitReached, Trajectory
    from rollout.endpoint import Endpoint
    from rollout.records import Prompt

__all__ = ["Endpoint", "LimitReached", "Prompt", "Trajectory"]

# Loaded on first use, so that a reward process does not wait for the agents and pydantic.
_HOMES = {
    "Endpoint": "endpoint",
    "LimitReached": "agents.trajectory",
    "Prompt": "records",
    "Trajectory": "agents.trajectory",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rollout' has no attribute {name!r}")
    return getattr(import_module(f"rollout.{_HOMES[name]}"), name)
