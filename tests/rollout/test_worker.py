import asyncio
import gc
import re
from types import SimpleNamespace

import pytest

from rollout.agents.config import AgentConfig
from rollout.code import Code
from rollout.engines.config import EngineConfig
from rollout.player import Batch, Draw, WorkerSetup
from rollout.records import Prompt, Sampling
from rollout.rewards.config import RewardConfig
from rollout.worker import RolloutWorker
from storage import tables
from storage.dumps import recorder
from storage.folder import Folder
from tests.rollout.scripted import PROMPT, Script


class Endless(RolloutWorker):
    def __init__(self):
        self._tags, self._scoring, self._setup = recorder.current(), {}, SimpleNamespace(seed=0)
        self.engine = None

    async def _play(self, *_):
        await asyncio.Event().wait()


def test_a_batch_that_is_stopped_in_its_middle_logs_no_error():
    reported = []

    async def scenario():
        asyncio.get_running_loop().set_exception_handler(lambda _, context: reported.append(context["message"]))
        batch = Batch(None, "r", "r", "train", 0, Sampling(4), 2, [Draw(n, 0, Prompt("p", "d", [])) for n in range(2)])
        task = asyncio.ensure_future(Endless().generate(batch))
        await asyncio.sleep(0.01)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        await asyncio.sleep(0.01)

    asyncio.run(scenario())
    gc.collect()
    assert reported == []


DRAWS = """
import random, numpy
async def agent(prompt, env, start):
    t = start([{"role": "user", "content": f"{random.random()} {numpy.random.rand()}"}])
    while True:
        await t.generate()
"""


class Scripted(RolloutWorker):
    def build_engine(self, setup):
        return Script("x")


@pytest.fixture
def played(tiny_model, tmp_path):
    """The rows of some batches, each of the prompt at one position, from a new worker."""

    def played(*positions, seed=0):
        agent, rewards = AgentConfig(agent="my.py:agent", max_turns=1), RewardConfig(functions=[])
        code, folder = Code({"my.py": DRAWS}), Folder(str(tmp_path))
        setup = WorkerSetup(tiny_model, None, "auto", 0, None, {}, EngineConfig(), agent, rewards, code, seed, 4, 1)
        worker, rows = Scripted(setup, "generator", 0, 1, (), False), []
        for position in positions:
            draws, path = [Draw(position, 0, PROMPT)], tables.new_path("trajectories", 0)
            written = asyncio.run(worker.evaluate(Batch(folder, "r", "r", "train", 0, Sampling(4), 2, draws, path)))
            rows += tables.read(folder, written.part.file).to_pylist()
        return rows

    return played


def test_each_batch_draws_its_own_random_numbers_on_whichever_worker(played):
    def numbers(*positions, seed=0):
        return [each for row in played(*positions, seed=seed) for each in re.findall(r"0\.\d+", row["prompt"])]

    one_worker = numbers(0, 1)
    assert one_worker == numbers(0) + numbers(1)
    assert len({*one_worker, *numbers(0, seed=1)}) == 12


def test_an_episode_that_runs_into_a_limit_before_any_reward_scores_zero(played):
    assert [(row["reward"], row["finish_reason"]) for row in played(0)] == [(0, "length")] * 2
