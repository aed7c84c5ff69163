"""SIGKILL and SIGSTOP at random moments to random roles of real runs, and then a check that nothing was lost."""

import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

import storage
from benchmarks import tasks
from benchmarks.measure import Options, Row
from benchmarks.pipeline import tiny_model
from storage.folder import Folder
from storage.history import History
from training import reproducing
from training.driver import prepare
from training.job import Job
from training.settings import load_config

FAULTS = 100
ROLES = ("generator", "generator", "trainer", "trainer", "driver")
PATIENCE = 300


@dataclass
class Tally:
    sent: Counter[str] = field(default_factory=Counter)
    recoveries: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))


def full(options: Options) -> Iterator[Row]:
    """A synchronous run with one rank, and an asynchronous one with two. Each takes half the faults."""
    model, tally = tiny_model(options.scratch), Tally()
    for seed, (staleness, ranks) in enumerate([(0, 1), (2, 2)]):
        shake(options.scratch / str(seed), model, staleness, ranks, FAULTS // 2, seed, tally)
    for kind, count in sorted(tally.sent.items()):
        yield Row(f"chaos: {kind}", "sent", [count])
    for role, seconds in sorted(tally.recoveries.items()):
        yield Row(f"chaos: from a fault of the {role} to the next step", "s", seconds)


def shake(
    folder: Path, model: str, staleness: int, ranks: int, faults: int, seed: int, tally: Tally, client: Any = None
) -> None:
    """Disturb one run `faults` times, let it finish, and check it. Raises AssertionError if it has lost anything."""
    settings = [f"model.name={model}", f"data.train={tasks.__file__}:numbered", f"rollout.agent={tasks.__file__}:slow"]
    settings += ["reward.functions=[]", "rollout.group_size=4", "rollout.max_new_tokens=8", "train.prompts_per_step=3"]
    settings += ["rollout.workers=2", f"train.workers={ranks}", f"rollout.max_staleness={staleness}", "train.lr=1e-3"]
    settings += [
        "checkpoint.every=5",
        "cluster.heartbeat_timeout=3",
        "cluster.max_restarts=1000",
        "cluster.timeout=120",
    ]
    settings += ["cluster.dashboard=false"]
    path, chance = str(folder / "run"), random.Random(seed)
    folder.mkdir(parents=True)
    seen: set[str] = set()
    family: set[psutil.Process] = set()

    def launch(steps: int) -> psutil.Popen:
        with (folder / "output").open("a") as output:
            command = [sys.executable, "-m", "training.run", *settings, f"run.dir={path}", f"run.steps={steps}"]
            return psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT)

    def advance(driver: psutil.Popen) -> None:
        """Wait for a step to be planned and trained from now on."""
        deadline, since = time.monotonic() + PATIENCE, time.time()
        while not (history := _history(path)) or not history.step or history.plans[history.step].time < since:
            assert driver.poll() is None and time.monotonic() < deadline, (folder / "output").read_text()[-3000:]
            time.sleep(0.1)
        seen.update(part.file.path for part in history.parts)

    driver, frozen = launch(10**6), []
    try:
        advance(driver)
        while faults:
            # Most faults come in bursts, so that the later ones land in the recovery from the first.
            burst, began = [chance.choice(ROLES) for _ in range(min(faults, chance.choice([1, 1, 3, 6, 9])))], 0.0
            for role in burst:
                time.sleep(chance.uniform(0, 1.5))
                family |= set(children := driver.children(recursive=True))
                victims = [driver] if role == "driver" else [p for p in children if _has_role(p, role)]
                if not victims:
                    continue
                number, began, faults = chance.choice([signal.SIGKILL, signal.SIGSTOP]), time.monotonic(), faults - 1
                with suppress(psutil.NoSuchProcess):
                    chance.choice(victims).send_signal(number)
                tally.sent[f"{number.name} to the {role}"] += 1
                if role == "driver":
                    frozen += [driver] * (number == signal.SIGSTOP)
                    driver = launch(10**6)
            advance(driver)
            if len(burst) == 1 and began:
                tally.recoveries[burst[0]].append(time.monotonic() - began)
            for older in (frozen.pop() for _ in range(len(frozen))):
                _thaw(older, driver)
                if driver.poll() is not None:
                    driver = launch(10**6)
                    advance(driver)
        driver.terminate()
        driver.wait()
        steps = storage.open_run(path).step + staleness + 3
        driver = launch(steps)
        assert driver.wait(PATIENCE) == 0, (folder / "output").read_text()[-3000:]
    finally:
        for process in (driver, *frozen):
            with suppress(psutil.NoSuchProcess):
                process.kill()
    alive = [p for p in psutil.wait_procs(list(family), 10)[1] if p.status() != psutil.STATUS_ZOMBIE]
    assert not alive, f"processes outlived their drivers: {alive}"
    _check(folder, settings, steps, staleness, seen, client)


def _thaw(older: psutil.Popen, newer: psutil.Popen) -> None:
    """Wake a frozen driver. One of the two is fenced: the older, unless it was frozen before it took the run."""
    older.send_signal(signal.SIGCONT)
    deadline = time.monotonic() + PATIENCE
    while older.poll() is None and newer.poll() is None:
        assert time.monotonic() < deadline, "two drivers are writing one run"
        time.sleep(0.1)
    assert 1 in (older.returncode, newer.returncode)
    with suppress(psutil.NoSuchProcess):
        older.kill()


def _check(folder: Path, settings: list[str], steps: int, staleness: int, seen: set[str], client: Any) -> None:
    run = storage.open_run(folder / "run")
    history, rows, ledger = run._now(), *(f.compute(scheduler="sync") for f in (run.trajectories(), run.ledger()))
    assert run.verify() == []
    assert seen <= {part.file.path for part in history.parts}, "committed rows were lost"
    assert rows.trajectory_id.is_unique and sorted(rows.trajectory_id) == sorted(ledger.trajectory_id)
    assert sorted(set(rows.position)) == list(range(steps * 3)), "prompts were skipped or drawn twice"
    assert set(ledger.fate) == {"trained"} and ledger.staleness.max() <= staleness
    on_disk = {path for table in ("trajectories", "checkpoints", "scratch") for path in history.folder.walk(table)}
    assert on_disk <= {file.path for file in history.files()}, "files were left over"
    others = [reproducing.prepare(run.path, str(folder / "again"), ["cluster.dashboard=false"], client)]
    if not staleness:
        others.append(prepare(load_config(None, *settings, f"run.dir={folder}/calm", f"run.steps={steps}"), client))
    for other in others:
        verdict = reproducing.distance(history, Job(other.session, other.run).wait(show=False)._now())
        assert "bit-equal" in verdict, verdict


def _history(path: str) -> History | None:
    return History(Folder(path)) if os.path.exists(f"{path}/run.json") else None


def _has_role(process: psutil.Process, role: str) -> bool:
    with suppress(psutil.Error):
        return "dataflow.worker" in (command := process.cmdline()) and command[-1].startswith(role)
    return False
