"""A whole training step, beside TRL's GRPOTrainer: the same model, dtype, threads, prompts and token limits."""

import json
import shutil
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import tasks
from benchmarks.measure import MODEL, Options, Row, apart, weighed

GROUP, LR = 8, 1e-6


def long(options: Options) -> Iterator[Row]:
    prompts = [[{"role": "user", "content": question}] for question in tasks.word_problems(options.prompts)]
    yield from _compare("long", options, prompts, groups=2, new_tokens=96, micro_batch=4, steps=2)


def short(options: Options) -> Iterator[Row]:
    from training.recipes import trips

    prompts = [row["prompt"] for row in trips.training_trips()]
    yield from _compare("short", options, prompts, groups=8, new_tokens=4, micro_batch=16, steps=3)


def _compare(
    name: str, options: Options, prompts: list[Any], groups: int, new_tokens: int, micro_batch: int, steps: int
) -> Iterator[Row]:
    """The first of `steps` warms up, and is not timed."""
    path = options.scratch / "prompts.jsonl"
    path.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    ours, theirs, plain = [], [], []
    for repeat in range(options.repeats):
        folder = str(options.scratch / f"run{repeat}")
        ours.append(weighed(with_rollbook, str(path), folder, steps, groups, new_tokens))
        theirs.append(weighed(with_trl, str(path), folder, steps, groups, new_tokens, micro_batch))
        if name == "short":
            plain.append(apart(write_and_read, str(options.scratch / "weights")))
    yield Row(f"{name} step", "s", [times["step"] for times, _ in ours], "TRL", [seconds for seconds, _ in theirs])
    yield Row(
        f"{name} peak memory", "GiB", [peak for _, peak in ours], "TRL", [peak for _, peak in theirs], inverse=True
    )
    if plain:
        publishing = [times["publish"] for times, _ in ours]
        yield Row("publishing weights", "s", publishing, "a safetensors write and read", plain, inverse=True)


def with_rollbook(prompts: str, folder: str, steps: int, groups: int, new_tokens: int) -> dict[str, float]:
    import training

    config = {
        "run": {"dir": folder, "steps": steps},
        "model": {"name": MODEL},
        "data": {"train": prompts, "shuffle": False},
        "reward": {"functions": f"{tasks.__file__}:varied"},
        "rollout": {"group_size": GROUP, "max_new_tokens": new_tokens},
        "train": {"prompts_per_step": groups, "lr": LR},
    }
    metrics = training.start(config).wait().metrics()[1:]
    assert metrics.applied.all()
    shutil.rmtree(folder)
    return {"step": metrics.seconds.mean(), "publish": metrics.publish_seconds.iloc[-1]}


def with_trl(prompts: str, folder: str, steps: int, groups: int, new_tokens: int, micro_batch: int) -> float:
    from datasets import Dataset
    from transformers import AutoTokenizer, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            ends.append(time.perf_counter())

    # Rendered here, since TRL would close an assistant's turn that the prompt has begun.
    tokenizer, texts = AutoTokenizer.from_pretrained(MODEL), []
    for messages in (json.loads(line)["prompt"] for line in Path(prompts).read_text().splitlines()):
        begun = messages[-1]["role"] == "assistant"
        options = {"tokenize": False, "add_generation_prompt": not begun, "continue_final_message": begun}
        texts.append(tokenizer.apply_chat_template(messages, **options))
    config = GRPOConfig(
        output_dir=f"{folder}-trl",
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        gradient_checkpointing=False,
        beta=0,
        learning_rate=LR,
        max_steps=steps,
        num_generations=GROUP,
        max_completion_length=new_tokens,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=groups * GROUP // micro_batch,
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
    )

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        return [tasks.varied(ids) for ids in completion_ids]

    GRPOTrainer(MODEL, reward, config, Dataset.from_dict({"prompt": texts}), callbacks=[Clock()]).train()
    return (ends[-1] - ends[0]) / (steps - 1)


def write_and_read(path: str) -> float:
    """One safetensors file of the model's float32 weights, written and then read into place."""
    import torch
    from safetensors.torch import load_file, save_file
    from transformers import AutoModelForCausalLM

    model, times = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), []
    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
    for _ in range(3):
        started = time.perf_counter()
        save_file(weights, path)
        for name, tensor in load_file(path).items():
            weights[name].copy_(tensor)
        times.append(time.perf_counter() - started)
        Path(path).unlink()
    return statistics.median(times)
