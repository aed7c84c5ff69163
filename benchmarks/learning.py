"""How many rollouts the quick start needs to reach 90% on held-out prompts, with and without the store's help."""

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
    """Nothing here is timed, so each core takes a run of its own."""
    cores = SimpleQueue[int]()
    for core in os.sched_getaffinity(0):
        cores.put(core)

    def run(name: str, seed: int) -> tuple[float, float]:
        core = cores.get()
        accuracy, drawn = apart(learn, f"{options.scratch}/{core}", core, seed, VARIANTS[name])
        cores.put(core)
        print(f"{name}, seed {seed}, every {EVERY} steps:", *(f"{value:.0%}" for value in accuracy), flush=True)
        return next((n for n, value in zip(drawn, accuracy, strict=True) if value >= 0.9), math.inf), accuracy[-1]

    with ThreadPoolExecutor(cores.qsize()) as pool:
        runs = {name: [pool.submit(run, name, seed) for seed in range(options.repeats)] for name in reversed(VARIANTS)}
    plain: Sequence[float] = ()
    for name in VARIANTS:
        counts, lasts = zip(*(future.result() for future in runs[name]), strict=True)
        yield Row(f"rollouts to 90%: {name}", "", counts, "plain" if plain else "", plain, inverse=True)
        yield Row(f"accuracy at step {STEPS}: {name}", "%", [100 * last for last in lasts])
        plain = plain or counts


def learn(folder: str, core: int, seed: int, overrides: list[str]) -> tuple[list[float], list[float]]:
    """At each evaluation: the accuracy, and how many training rollouts have been drawn."""
    os.sched_setaffinity(0, {core})
    import training

    common = [f"run.dir={folder}", f"run.seed={seed}", f"run.steps={STEPS}", f"eval.every={EVERY}", "replay.fraction=0"]
    run = training.start("quickstart", *common, "cluster.dashboard=false", "checkpoint.keep=1", *overrides).wait()
    evals, drawn = run.evals(), run.metrics().set_index("step").episodes.cumsum()
    shutil.rmtree(folder)
    return evals.pass_at_1.tolist(), drawn.reindex(evals.step, fill_value=0).tolist()
