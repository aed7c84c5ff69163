"""The chaos run in short, the measure of memory, and the GPU benchmark's code at a size that a CPU can run."""

import pytest

from benchmarks import chaos, endpoint, gpu, measure, ranks
from tests import tiny


@pytest.mark.clusters
@pytest.mark.timeout(600)
def test_a_short_chaos_run_loses_nothing(tiny_model, client, tmp_path):
    tally = chaos.Tally()
    chaos.shake(tmp_path / "chaos", tiny_model, 0, 1, 5, 3, tally, client, mistakes=["stray files"])
    assert (tally.sent.total(), len(tally.mistakes), min(tally.mistakes.values()) > 0) == (5, 2, True)


@pytest.mark.clusters
def test_sixteen_ranks_are_busy_on_long_tailed_answers_and_each_reads_a_sixteenth(tmp_path):
    found = measure.apart(ranks.dealt, str(tmp_path), 0)
    assert found["in order"]["busy"] < 70 < 95 <= found["balanced"]["busy"]
    assert found["balanced"]["read"] == 1024 / 16


@pytest.mark.clusters
def test_each_of_two_ranks_needs_about_half_the_memory_to_load_a_mixture(tmp_path):
    one, two = ranks.load_peaks(str(tmp_path), 0)
    # Its weights alone are over 450 MB in float32.
    assert one > 450 and two < 0.7 * one


@pytest.mark.agents
def test_the_endpoint_benchmark_runs(tmp_path):
    early, late = measure.apart(endpoint.measure, tiny.save(tmp_path, max_position_embeddings=8192), 20, [1, 3])
    assert 0 < early < 1000 and 0 < late < 1000


def test_the_gpu_benchmark_runs(tmp_path):
    shape = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8, "tie_word_embeddings": True}
    found = gpu.measure(str(tmp_path), 2, shape, {"groups": 1, "samples": 2, "prompt": 4, "completion": 2}, [], True)
    assert (len(found["ours"]["steps"]), len(found["theirs"]["steps"])) == (2, 2)
    # 1,600 weights meet 8 nodes, the head's 1,024 meet 4, and attention has 28 pairs of 16 numbers, twice.
    assert found["flops"] == 6 * (1600 * 8 + 1024 * 4 + 28 * 16 * 2)


def test_a_process_peak_memory_leaves_out_its_parents():
    held = b"x" * 200_000_000
    assert measure.apart(measure.peak_memory) < 0.1 < len(held) / 1e9 < measure.peak_memory()
