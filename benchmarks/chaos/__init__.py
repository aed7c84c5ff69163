"""Signals at random moments to random roles of real runs, mistakes of their user, and a check that nothing was lost."""

import itertools
import random
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import psutil

import storage
from benchmarks import tasks
from benchmarks.chaos.mistakes import BROKEN, MISTAKES, User
from benchmarks.chaos.victim import Tally, Victim
from benchmarks.measure import Options, Row
from benchmarks.pipeline import tiny_model
from training.config.loading import load_config
from training.derived import reproducing
from training.driver import prepare
from training.job import Job

FAULTS = 100
ROLES = ("generator", "generator", "trainer", "trainer", "driver")
SIGNALS = (signal.SIGKILL, signal.SIGSTOP)


def full(options: Options) -> Iterator[Row]:
    """A synchronous run with one rank, and an asynchronous one with two. Each takes half the signals."""
    model, tally = tiny_model(options.scratch), Tally()
    for seed, (staleness, ranks) in enumerate([(0, 1), (2, 2)]):
        # Groups that a broken reward has spoiled are replaced, so such a run is not the undisturbed one.
        mistakes = [name for name in MISTAKES if staleness or name != "a reward that raises"]
        folder = options.scratch / str(seed)
        shake(folder, model, staleness, ranks, FAULTS // 2, seed, tally, timed=True, mistakes=mistakes)
        print(f"max_staleness={staleness}, {ranks} rank(s): nothing was lost", flush=True)
    for kind, count in sorted(tally.sent.items()):
        yield Row(f"chaos: {kind}", "sent", [count])
    for kind, count in sorted(tally.mistakes.items()):
        yield Row(f"chaos: {kind}", "times", [count])
    for kind, seconds in sorted(tally.recoveries.items()):
        yield Row(f"chaos: {kind}", "s", seconds)


def shake(
    folder: Path,
    model: str,
    staleness: int,
    ranks: int,
    faults: int,
    seed: int,
    tally: Tally,
    client: Any = None,
    timed: bool = False,
    mistakes: Sequence[str] = (),
) -> None:
    """Disturb one run, let it finish, and check it. Raises AssertionError if it has lost anything.

    It gets `faults` signals. If `timed`, each kind first comes alone. The others come in bursts, and land in each
    other's recovery. Each of `mistakes` is made once, after a burst.
    """
    user = User(folder, model)
    settings = [*user.settings, f"data.train={tasks.__file__}:numbered"]
    settings += ["rollout.group_size=4", "rollout.max_new_tokens=8", "train.prompts_per_step=3", "train.lr=1e-3"]
    settings += ["rollout.workers=2", f"train.workers={ranks}", f"rollout.max_staleness={staleness}"]
    settings += ["checkpoint.every=5", "cluster.heartbeat_timeout=3", "cluster.max_restarts=1000"]
    settings += ["cluster.timeout=120", "cluster.dashboard=false"]
    chance, goal, to_make = random.Random(seed), tally.sent.total() + faults, list(mistakes)
    with closing(Victim(folder, settings, chance, tally)) as run:
        run.advance()
        for role, number in itertools.product(dict.fromkeys(ROLES) if timed else (), SIGNALS):
            began = run.strike(role, number)
            # More steps than the groups already finished could feed.
            run.advance(staleness + 1)
            # Training goes on without a generator, so its recovery is its replacement's joining.
            recovered = run.rejoined(began) if role == "generator" else time.time()
            tally.recoveries[f"recovery from {number.name} to the {role}"].append(recovered - began)
            run.thaw()
        while (left := goal - tally.sent.total()) or to_make:
            for _ in range(min(left, chance.choice([3, 6, 9, 12]))):
                run.strike(chance.choice(ROLES), chance.choice(SIGNALS))
            run.advance()
            run.thaw()
            if to_make:
                MISTAKES[name := to_make.pop(0)](user, run)
                tally.mistakes[name] += 1
        steps = run.finish(staleness + 3)
    alive = [p for p in psutil.wait_procs(list(run.family), 10)[1] if p.status() != psutil.STATUS_ZOMBIE]
    assert not alive, f"processes outlived their drivers: {alive}"
    _check(folder, settings, steps, staleness, run.seen, user, client)


def _check(
    folder: Path, settings: list[str], steps: int, staleness: int, seen: set[str], user: User, client: Any
) -> None:
    run = storage.open_run(folder / "run")
    history, rows, ledger = run._now(), *(f.compute(scheduler="sync") for f in (run.trajectories(), run.ledger()))
    assert run.verify() == []
    assert seen <= {part.file.path for part in history.parts}, "committed rows were lost"
    assert rows.trajectory_id.is_unique and sorted(rows.trajectory_id) == sorted(ledger.trajectory_id)
    spoiled = rows[rows.error.str.contains(BROKEN, na=False)]
    assert spoiled.empty != user.broke_the_reward
    positions = steps * 3 + spoiled.position.nunique()
    assert sorted(set(rows.position)) == list(range(positions)), "prompts were skipped or drawn twice"
    sound = ledger[~ledger.trajectory_id.isin(spoiled.trajectory_id)]
    assert set(sound.fate) == {"trained"} and sound.staleness.max() <= staleness
    assert all(path.read_text() == path.name for path in user.strays), "the user's own files were changed"
    on_disk = {path for table in ("trajectories", "checkpoints", "scratch") for path in history.folder.walk(table)}
    left_over = (
        on_disk
        - {file.path for file in history.files()}
        - {path[len(run.path) + 1 :] for path in map(str, user.strays)}
    )
    assert not left_over, f"files were left over: {left_over}"
    others = [reproducing.prepare(run.path, str(folder / "again"), ["cluster.dashboard=false"], client)]
    if not staleness:
        others.append(prepare(load_config(None, *settings, f"run.dir={folder}/calm", f"run.steps={steps}"), client))
    for other in others:
        verdict = reproducing.distance(history, Job(other.session, other.run).wait(show=False)._now())
        assert "bit-equal" in verdict, verdict
