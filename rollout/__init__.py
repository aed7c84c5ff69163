"""Prompt in, scored group out. These names are what users' agents and environments meet."""

from rollout.agents.trajectory import LimitReached, Trajectory
from rollout.records import Prompt

__all__ = ["LimitReached", "Prompt", "Trajectory"]
