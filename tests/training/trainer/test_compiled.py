"""The GPU's way to logprobs, traced by torch.compile on a CPU, in a real rank: all of it but the kernels."""

import itertools
import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from torch._dynamo import lookup_backend

from rollout.model import flex, products
from rollout.model.attention import Scores
from rollout.model.forest import Forest
from storage.errors import InputError
from storage.events import Execution
from storage.folder import Folder
from tests import tiny
from tests.families import FAMILIES
from tests.faulty import RecordingRank
from tests.training.trainer.formulas import ADVANTAGES, assert_gradients, make_rows, reference_loss, write_plan
from training.config.keys import TensorsConfig
from training.trainer import activations, compiled, heads, logprobs, policy
from training.trainer.messages import PolicySetup

CPU = torch.device("cpu")
SLOW = pytest.mark.skipif("ROLLBOOK_ALL_MODELS" not in os.environ, reason="`make test-models` runs this")
MEASURED_FIRST = ("train.kl=0.5", "train.updates=2")


@pytest.fixture
def graphs(monkeypatch):
    """For each graph that has been compiled, whether it holds FlexAttention."""
    graphs, compile = [], torch.compile

    def backend(graph, inputs):
        has_attention = "flex_attention" in graph.code
        function = lookup_backend("aot_eager")(graph, inputs)
        graphs.append(has_attention)
        return function

    monkeypatch.setattr(
        torch, "compile", lambda function, **options: compile(function, **options | {"backend": backend})
    )
    # It refuses gradients on a CPU, for which only the kernel is missing.
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    for module, name in ((flex, "_kernel"), (compiled, "_fused_head")):
        once = getattr(module, name).__wrapped__()
        monkeypatch.setattr(module, name, lambda once=once: once)
    yield graphs
    torch.compiler.reset()


class AsOnAGpu(RecordingRank):
    """One rank, with FSDP managing its weights, and its layers compiled and checkpointed."""

    def __init__(self, folder, monkeypatch, model, compile=True, **setup):
        shard, fused = policy.fully_shard, compiled.fused if compile else lambda forward: forward
        monkeypatch.setattr(products, "by_onednn", lambda *_: False)
        monkeypatch.setattr(policy, "fully_shard", lambda module, ignored_params=None, **rest: shard(module, **rest))
        monkeypatch.setattr(policy, "checkpointed", lambda f, *rest: activations.checkpointed(fused(f), *rest))
        super().__init__(PolicySetup(model, activation_checkpointing=True, **setup), 0, 1, "127.0.0.1", (), 1, 60)
        self.join(*self.listen(), [])
        monkeypatch.setattr(logprobs, "over_tree", partial(compiled.over_tree, windows=self._policy.trees.windows))
        monkeypatch.setattr(heads, "bare", compiled.head)
        monkeypatch.setattr(compiled, "CHUNK", 100 * 262)
        self._policy.pack_as("trees")
        self._run, self._steps, self._monkeypatch = Folder(folder), itertools.count(1), monkeypatch

    def step(self, rows, *overrides):
        plan = write_plan(self._run, rows, ADVANTAGES, overrides, next(self._steps))
        execution = Execution(ranks=1, threads=1, micro_batch_tokens=4096, packing="trees")
        self.train(self._run, plan, execution, TensorsConfig(enabled=False))
        return self.recorded()[-1][1]

    def meet_every_length(self):
        """As a run begins, with an idle rank's one token. Then with the reference and an update that is measured."""
        self.try_row(130, with_reference=False)
        for length in (1, 100, 128, 129, 256, 300):
            ids = np.random.default_rng(0).integers(2, 262, (2, length + 1))
            rows = [{"token_ids": i, "loss_mask": np.arange(len(i)) > 0, "logprobs": [-5.0] * len(i)} for i in ids]
            self.step(rows, *MEASURED_FIRST)

        def no_scores(query, *_):  # In the kernel's place, torch would make the dense ones.
            return torch.zeros_like(query), *torch.zeros(2, *query.shape[:3])

        self._monkeypatch.setattr(sys.modules["torch._higher_order_ops.flex_attention"], "math_attention", no_scores)
        row = logprobs.Sequence(np.arange(16385) % 262, np.arange(16000, 16385), np.zeros(0), 1.0)
        for with_gradients in (False, True):
            with self._policy.working(), torch.set_grad_enabled(with_gradients):
                assert self._policy.logprobs([row])[0].isfinite().sum() == 385


@pytest.fixture
def rank(graphs, monkeypatch, tmp_path):
    ranks = []
    yield lambda *args, **setup: ranks.append(AsOnAGpu(tmp_path / "run", monkeypatch, *args, **setup)) or ranks[0]
    ranks[0].close()


@pytest.mark.sizes
def test_gradients_are_exact_and_all_lengths_take_four_compilations(rank, graphs, tmp_path):
    # Its heads are as wide as the shortest forest is long.
    rank, net = rank(tiny.save(tmp_path / "model", "qwen3", head_dim=256)), tiny.model("qwen3", head_dim=256)
    rank.try_row(2, with_reference=False)
    rows = make_rows(net)
    assert_gradients(net, reference_loss("grpo", net, net, rows, ADVANTAGES), rank.step(rows))
    rank.meet_every_length()
    assert sorted(graphs) == [False, False, True, True]


@pytest.mark.sizes
@pytest.mark.parametrize(
    ("family", "setup", "most"),
    [
        pytest.param("gpt-oss", {}, 4, marks=SLOW),
        pytest.param("Gemma 2", {}, 4, marks=SLOW),
        ("Gemma 2", {"compile": False}, 2),
        ("Qwen3 MoE", {"lora_rank": 4}, 3),
    ],
    ids=str,
)
def test_windows_caps_sinks_experts_and_adapters(rank, graphs, family, setup, most, tmp_path):
    folder = FAMILIES[family].save(tmp_path / "model")
    rank, net = rank(folder, dtype="bfloat16", **setup), FAMILIES[family].open(folder)
    rank.try_row(2, with_reference=False)
    gradients = rank.step(rows := make_rows(net))
    if "lora_rank" not in setup:
        assert_gradients(net, reference_loss("grpo", net, net, rows, ADVANTAGES), gradients, tolerance=0.2)
    rank.meet_every_length()
    assert 0 < sum(graphs) <= most and len(graphs) - sum(graphs) <= 2, graphs


def attend(function=lambda attend: attend):
    inputs = torch.ones(3, 1, 1, 256, 16)
    return function(flex.attention(Forest.of([np.arange(256)]), CPU, [None]))(*inputs, Scores())


def test_a_layer_that_may_be_compiled_no_more_still_has_the_fused_kernel(graphs):
    def layer(attend):
        calls = [0]

        def forward(*inputs):
            return attend(*inputs) if calls[0] else inputs[0] + 1

        function = torch.compile(forward)
        return lambda *inputs: (function(*inputs), calls.insert(0, 1), function(*inputs))

    with torch._dynamo.config.patch(recompile_limit=1):
        attend(layer)
    assert graphs == [False, True]


def test_with_the_compiler_off_attention_is_an_error(graphs):
    for stance in ("force_eager", "eager_on_recompile"):
        with torch.compiler.set_stance(stance), pytest.raises(InputError, match=r"torch\.compile is turned off"):
            attend()


@pytest.mark.clusters
@pytest.mark.parametrize("variable", ["TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE"])
def test_so_it_is_with_a_variable_that_turns_it_off(variable, monkeypatch):
    monkeypatch.setenv(variable, "1")
    script = f"import {__name__} as tests; tests.attend()"
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert "InputError: torch.compile is turned off" in ended.stderr
