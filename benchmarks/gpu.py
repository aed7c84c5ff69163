"""The trainer on one GPU, at Qwen3-0.6B's shape with random weights, beside the same step on padded rows."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.measure import Options, Row, apart

SHAPE = {"vocab_size": 151936, "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28}
SHAPE |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": True}
SIZES = {"groups": 8, "samples": 8, "prompt": 512, "completion": 512}
H100_FLOPS = 989e12
"""Dense bf16."""


def compare(options: Options) -> Iterator[Row]:
    import torch

    if not torch.cuda.is_available():
        yield Row("trainer on a GPU", "s", [])
        return
    ours, theirs, flops = apart(measure, str(options.scratch), options.repeats, SHAPE, SIZES, ["0"])
    yield Row(f"trainer on {torch.cuda.get_device_name()}", "s", ours, "padded rows", theirs)
    yield Row("its share of an H100's arithmetic", "%", [100 * flops / seconds / H100_FLOPS for seconds in ours])


def measure(
    scratch: str, repeats: int, shape: dict[str, int], sizes: dict[str, int], gpus: list[str]
) -> tuple[list[float], list[float], float]:
    """Seconds a step for each, and the arithmetic that the tree's distinct tokens need, with no recomputation."""
    import pyarrow as pa
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from storage import tables
    from storage.events import Execution
    from storage.folder import Folder
    from storage.plan import Plan, PlannedRow, Update
    from training.config.keys import TensorsConfig, TrainConfig
    from training.trainer.messages import MICRO_BATCH_TOKENS, PolicySetup
    from training.trainer.rank import Rank

    groups, samples, prompt, completion = sizes.values()
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3", **shape))
    model.save_pretrained(f"{scratch}/model")
    ids = torch.randint(shape["vocab_size"], (groups, samples, prompt + completion))
    ids[:, :, :prompt] = ids[:, :1, :prompt]
    ids, advantages, count = ids.flatten(0, 1), torch.randn(groups * samples), groups * samples * completion

    folder, mask = Folder(f"{scratch}/run"), [False] * prompt + [True] * completion
    rows = [{"token_ids": row, "loss_mask": mask, "logprobs": [-12.0] * len(mask)} for row in ids.tolist()]
    file = tables.write(folder, "rows.parquet", pa.Table.from_pylist(rows, tables.TRAJECTORIES))
    update = Update(
        rows=[PlannedRow(0, n, "", "", "", a, completion) for n, a in enumerate(advantages.tolist())], denominator=count
    )
    plan = Plan(step=1, lr=1e-6, settings=TrainConfig().objective.model_dump(), files=[file], updates=[update])
    rank = Rank(PolicySetup(f"{scratch}/model"), 0, 1, "127.0.0.1", tuple(gpus), torch.get_num_threads(), 600)
    rank.join(*rank.listen(), [])
    execution = Execution(ranks=1, threads=torch.get_num_threads(), micro_batch_tokens=MICRO_BATCH_TOKENS["gpu"])
    ours = _times(lambda: rank.train(folder, plan.write(folder), execution, TensorsConfig(enabled=False)), repeats)
    rank.close()

    device = "cuda" if gpus else "cpu"
    model, ids, advantages = model.to(device), ids.to(device), advantages.to(device)
    optimiser = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)

    def padded() -> float:
        for batch, advantage in zip(ids.split(samples), advantages.split(samples), strict=True):
            with torch.autocast(device, torch.bfloat16, enabled=bool(gpus)):
                logits = model(batch[:, :-1], use_cache=False, logits_to_keep=completion).logits
            logprobs = logits.float().log_softmax(-1).gather(-1, batch[:, prompt:, None])[..., 0]
            (-((logprobs - logprobs.detach()).exp() * advantage[:, None]).sum() / count).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        return norm.item()

    head = shape["vocab_size"] * shape["hidden_size"]
    body = sum(parameter.numel() for parameter in model.parameters()) - head
    pairs = groups * prompt**2 / 2 + count * (prompt + completion / 2)
    attention = 2 * pairs * shape["num_hidden_layers"] * shape["num_attention_heads"] * shape["head_dim"]
    return ours, _times(padded, repeats), 6 * (body * (groups * prompt + count) + head * count + attention)


def _times(step: Callable[[], Any], repeats: int) -> list[float]:
    """Each step ends by reading a number back from the device. The first two compile, and are not counted."""
    times = []
    for _ in range(repeats + 2):
        started = time.perf_counter()
        step()
        times.append(time.perf_counter() - started)
    return times[2:]
