"""How many rollouts the quick start needs to reach 90% on held-out prompts, with and without the store's help."""

import math
from collections.abc import Iterator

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
    plain: list[float] = []
    for number, (name, overrides) in enumerate(VARIANTS.items()):
        runs = [
            apart(learn, f"{options.scratch}/{number}-{seed}", seed, overrides)[0] for seed in range(options.repeats)
        ]
        counts = [count for count, _ in runs]
        yield Row(f"rollouts to 90%: {name}", "", counts, "plain" if plain else "", plain, inverse=True)
        yield Row(f"accuracy at step {STEPS}: {name}", "%", [100 * last for _, last in runs])
        plain = plain or counts


def learn(folder: str, seed: int, overrides: list[str]) -> tuple[float, float]:
    import shutil

    import training

    common = [f"run.dir={folder}", f"run.seed={seed}", f"run.steps={STEPS}", f"eval.every={EVERY}", "replay.fraction=0"]
    run = training.start("quickstart", *common, *overrides).wait()
    accuracy, drawn = run.evals().set_index("step").pass_at_1, run.metrics().set_index("step").episodes.cumsum()
    shutil.rmtree(folder)
    reached = accuracy[accuracy >= 0.9].index
    return float(drawn.get(reached[0], 0)) if len(reached) else math.inf, accuracy.iloc[-1]
