"""Samples in, weighted rewards out."""

import asyncio
import itertools
import math
import pickle
from collections import Counter
from dataclasses import replace

from rollout.code import Code
from rollout.records import Score, derive_seed
from rollout.rewards.child import Request
from rollout.rewards.config import RewardConfig
from rollout.rewards.functions import Sample, Setup, component_name, score_of
from rollout.rewards.pool import Pool
from storage.errors import InputError, RunError

__all__ = ["Sample", "Scorer", "check"]


def check(config: RewardConfig, code: Code, columns: set[str], has_answers: bool) -> None:
    """Load the functions, and raise InputError for whatever is sure to fail on data with these `columns`."""
    owners = {"env": "the environment's reward"}
    for function in _setup(config, code).load():
        name = component_name(function.spec)
        if name in owners:
            raise InputError(
                f"reward.functions: {function.spec} and {owners[name]} share the name {name!r}; rename one"
            )
        owners[name] = function.spec
        function.check(columns, has_answers)


class Scorer:
    """Owns the reward functions' weights and seeds, and their processes, the first of which starts at once."""

    def __init__(self, config: RewardConfig, code: Code, *, seed: int, max_new_tokens: int, max_steps: int = 0) -> None:
        setup = replace(_setup(config, code), seed=seed, max_new_tokens=max_new_tokens, max_steps=max_steps)
        self._seed = seed
        self._weights = [1.0, *(config.weights or [1.0] * len(config.functions))]
        self._pool = Pool(setup, config.max_concurrent) if config.functions else None
        self._ids = itertools.count()

    async def score(self, samples: list[Sample], step: int = 0) -> list[Score]:
        """One score for each of a group's samples. TRL's functions see `step` as `trainer_state.global_step`."""
        by_function = [[score_of("env", sample.episode_reward) for sample in samples]]
        if self._pool and samples:
            try:
                by_function += await self._run(self._pool, samples, step)
            except RunError as error:
                return [Score(None, error=str(error)) for _ in samples]
        return [self._combine(parts) for parts in zip(*by_function, strict=True)]

    async def close(self) -> None:
        """End the processes. Their exit handlers run, unless a function is stuck."""
        if self._pool:
            await asyncio.to_thread(self._pool.close)

    async def _run(self, pool: Pool, samples: list[Sample], step: int) -> list[list[Score]]:
        kinds = pool.kinds.result() if pool.kinds.done() else await asyncio.wrap_future(pool.kinds)
        pickles = [pickle.dumps(sample) for sample in samples]
        # Repeats of a completion are numbered, so that each draws its own random numbers.
        seeds, repeats = [], Counter[tuple[str, str]]()
        for sample in samples:
            key = sample.prompt.id, sample.completion
            seeds.append(derive_seed(self._seed, *key, repeats[key]))
            repeats[key] += 1
        alone = [slice(at, at + 1) for at in range(len(samples))]
        requests = [
            Request(next(self._ids), index, pickles[call], sum(seeds[call], index) % 2**63, step)
            for index, (takes_group, _) in enumerate(kinds)
            for call in ([slice(None)] if takes_group else alone)
        ]
        scores = await asyncio.wrap_future(pool.submit(requests))
        return [scores[at : at + len(samples)] for at in range(0, len(scores), len(samples))]

    def _combine(self, parts: tuple[Score, ...]) -> Score:
        components = {name: value for part in parts for name, value in part.components.items()}
        if errors := [part.error for part in parts if part.error]:
            return Score(None, components, "\n".join(errors))
        terms = [w * part.reward for w, part in zip(self._weights, parts, strict=True) if part.reward is not None]
        if not math.isfinite(sum(terms)):
            return Score(None, components, f"the weighted sum of {components} is not finite")
        return Score(sum(terms) if terms else None, components)


def _setup(config: RewardConfig, code: Code) -> Setup:
    return Setup(config.functions, code, config.pattern, config.length_margin, config.timeout)
