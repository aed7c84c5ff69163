"""What `rollbook check` says of a run on this machine's CPU, against that run."""

import json

import pytest

from tests import tiny
from tests.training.sizing.real_cpu import peaks
from training.cli import execute
from training.sizing import GIB

pytestmark = [pytest.mark.sizes, pytest.mark.timeout(600)]
# Large enough that the model, and not the imports, is most of a worker.
SHAPE = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 6, "head_dim": 128}


@pytest.mark.parametrize(
    ("changes", "roles"),
    [((), {}), (("rollout.max_staleness=1", "train.kl=0.1"), {"trainer": "trainer_gib", "generator": "generator_gib"})],
    ids=["taking turns", "side by side, with a reference"],
)
def test_the_estimate_is_within_a_quarter_of_the_peak(settings, tmp_path, capsys, monkeypatch, changes, roles):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    arguments = [*settings, f"model.name={tiny.save(tmp_path / 'model', 'qwen3', **SHAPE)}", "run.steps=2", *changes]
    arguments += [f"run.dir={tmp_path / 'run'}"]
    execute(["check", *arguments, "--json"])
    said, measured = json.loads(capsys.readouterr().out), peaks(arguments)
    for role, key in (roles | {"host": "host_gib"}).items():
        assert said[key] == pytest.approx(measured[role] / GIB, rel=0.25), role
