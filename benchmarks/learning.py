"""How many rollouts the quick start needs to reach 90% on held-out prompts, alone, with the store or a teacher."""

import math
import os
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

from benchmarks.measure import Options, Row, apart

STEPS, EVERY = 20, 2
VARIANTS = {
    "plain": [],
    "filtering, curriculum and replay": [
        "replay.fraction=0.5",
        "filter.groups=pass_rate < 1",
        "filter.retire_above=0.9",
        "filter.favour_mixed=true",
    ],
}


def rollouts(options: Options) -> Iterator[Row]:
    yield from _compare(options, {name: ["quickstart", f"run.steps={STEPS}", *own] for name, own in VARIANTS.items()})


def distilling(options: Options) -> Iterator[Row]:
    """`rollouts` has the figure for GRPO."""
    teacher = str(options.scratch / "teacher")
    apart(train_teacher, teacher)
    yield from _compare(options, {"distilled": ["distill", f"teacher.name={teacher}"]})


def train_teacher(folder: str) -> None:
    import training

    training.start("quickstart", f"run.dir={folder}", "data.eval={}", "cluster.dashboard=false").wait()


def _compare(options: Options, variants: dict[str, list[str]]) -> Iterator[Row]:
    """Nothing here is timed, so each core takes a run of its own."""
    cores = SimpleQueue[int]()
    for core in os.sched_getaffinity(0):
        cores.put(core)

    def run(name: str, seed: int) -> tuple[float, float]:
        core = cores.get()
        accuracy, drawn = apart(learn, f"{options.scratch}/{core}", core, seed, variants[name])
        cores.put(core)
        print(f"{name}, seed {seed}, every {EVERY} steps:", *(f"{value:.0%}" for value in accuracy), flush=True)
        return next((n for n, value in zip(drawn, accuracy, strict=True) if value >= 0.9), math.inf), accuracy[-1]

    with ThreadPoolExecutor(cores.qsize()) as pool:
        runs = {name: [pool.submit(run, name, seed) for seed in range(options.repeats)] for name in reversed(variants)}
    plain: Sequence[float] = ()
    for name in variants:
        counts, lasts = zip(*(future.result() for future in runs[name]), strict=True)
        yield Row(f"rollouts to 90%: {name}", "", counts, "plain" if plain else "", plain, inverse=True)
        yield Row(f"last accuracy: {name}", "%", [100 * last for last in lasts])
        plain = plain or counts


def learn(folder: str, core: int, seed: int, arguments: list[str]) -> tuple[list[float], list[float]]:
    """At each evaluation: the accuracy, and how many training rollouts have been drawn."""
    os.sched_setaffinity(0, {core})
    import training

    common = [f"run.dir={folder}", f"run.seed={seed}", f"eval.every={EVERY}", "replay.fraction=0"]
    run = training.start(arguments[0], *common, "cluster.dashboard=false", "checkpoint.keep=1", *arguments[1:]).wait()
    evals, drawn = run.evals(), run.metrics().set_index("step").episodes.cumsum()
    shutil.rmtree(folder)
    return evals.pass_at_1.tolist(), drawn.reindex(evals.step, fill_value=0).tolist()
