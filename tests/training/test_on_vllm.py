import importlib.util

import psutil
import pytest

from tests import tiny
from tests.runs import TASK, history, table, until
from tests.training.test_distilling import assert_taught

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="`make test-vllm` runs this")


@pytest.mark.timeout(900)
@pytest.mark.parametrize("changes", [("rollout.max_staleness=1",), ("model.lora_rank=8", "train.lr=3e-2")])
def test_a_run_on_vllm_learns(train, changes):
    learning = (f"reward.functions={TASK}:stops", "run.steps=30", "train.lr=1e-2", "rollout.group_size=16")
    run = train("rollout.engine=vllm", f"data.eval={TASK}:held_out", *learning, *changes)
    metrics = run.metrics()
    assert metrics.reward_mean[:2].mean() < 0.3 < 0.7 < metrics.reward_mean[-5:].mean()
    assert metrics[metrics.staleness_max == 0].logprob_gap_max.max() < 2e-4
    assert set(table(run.trajectories("split == 'eval'")).max_version) == {0, 30}


@pytest.mark.timeout(900)
def test_a_teacher_on_vllm_takes_turns_with_the_generator(train, tmp_path):
    teacher = f"teacher.name={tiny.save(tmp_path, seed=1)}", "teacher.workers=0", "train.algorithm=distill"
    assert_taught(train("rollout.engine=vllm", *teacher), tiny.model(seed=1))


@pytest.mark.timeout(900)
def test_two_engines_that_are_killed_in_one_step_are_both_replaced(start):
    job = start("rollout.engine=vllm", "rollout.workers=2", "rollout.max_staleness=0", "run.steps=40")
    until(lambda: job.run.step >= 1, 600)
    engines = [p for p in psutil.Process().children(recursive=True) if "vllm_process" in " ".join(p.cmdline()[:4])]
    for engine in engines:
        engine.kill()
    run = job.wait(show=False)
    assert sum("vLLM's process has ended" in incident.message for incident in history(run).incidents) == 2
    assert (len(engines), table(run.ledger()).fate.tolist()) == (2, ["trained"] * 320)
