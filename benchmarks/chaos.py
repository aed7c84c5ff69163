"""SIGKILL and SIGSTOP at random moments to random roles of real runs, and then a check that nothing was lost."""

import itertools
import random
import signal
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

import storage
from benchmarks import tasks
from benchmarks.measure import Options, Row
from benchmarks.pipeline import tiny_model
from storage.folder import Folder
from storage.history import History, read_record
from training.config.loading import load_config
from training.derived import reproducing
from training.driver import prepare
from training.job import Job

FAULTS = 100
ROLES = ("generator", "generator", "trainer", "trainer", "driver")
SIGNALS = (signal.SIGKILL, signal.SIGSTOP)
PATIENCE = 300


@dataclass
class Tally:
    sent: Counter[str] = field(default_factory=Counter)
    recoveries: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))


def full(options: Options) -> Iterator[Row]:
    """A synchronous run with one rank, and an asynchronous one with two. Each takes half the faults."""
    model, tally = tiny_model(options.scratch), Tally()
    for seed, (staleness, ranks) in enumerate([(0, 1), (2, 2)]):
        shake(options.scratch / str(seed), model, staleness, ranks, FAULTS // 2, seed, tally, timed=True)
        print(f"max_staleness={staleness}, {ranks} rank(s): nothing was lost", flush=True)
    for kind, count in sorted(tally.sent.items()):
        yield Row(f"chaos: {kind}", "sent", [count])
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
) -> None:
    """Disturb one run `faults` times, let it finish, and check it. Raises AssertionError if it has lost anything.

    If `timed`, each kind of fault first comes alone. The others come in bursts, and land in each other's recovery.
    """
    settings = [f"model.name={model}", f"data.train={tasks.__file__}:numbered", f"rollout.agent={tasks.__file__}:slow"]
    settings += ["reward.functions=[]", "rollout.group_size=4", "rollout.max_new_tokens=8", "train.prompts_per_step=3"]
    settings += ["rollout.workers=2", f"train.workers={ranks}", f"rollout.max_staleness={staleness}", "train.lr=1e-3"]
    settings += ["checkpoint.every=5", "cluster.heartbeat_timeout=3", "cluster.max_restarts=1000"]
    settings += ["cluster.timeout=120", "cluster.dashboard=false"]
    folder.mkdir(parents=True)
    chance, goal = random.Random(seed), tally.sent.total() + faults
    with closing(_Victim(folder, settings, chance, tally)) as run:
        run.advance()
        for role, number in itertools.product(dict.fromkeys(ROLES) if timed else (), SIGNALS):
            began = run.strike(role, number)
            # More steps than the groups already finished could feed.
            run.advance(staleness + 1)
            # Training goes on without a generator, so its recovery is its replacement's joining.
            recovered = run.rejoined(began) if role == "generator" else time.time()
            tally.recoveries[f"recovery from {number.name} to the {role}"].append(recovered - began)
            run.thaw()
        while left := goal - tally.sent.total():
            for _ in range(min(left, chance.choice([3, 6, 9, 12]))):
                run.strike(chance.choice(ROLES), chance.choice(SIGNALS))
            run.advance()
            run.thaw()
        steps = run.finish(staleness + 3)
    alive = [p for p in psutil.wait_procs(list(run.family), 10)[1] if p.status() != psutil.STATUS_ZOMBIE]
    assert not alive, f"processes outlived their drivers: {alive}"
    _check(folder, settings, steps, staleness, run.seen, client)


class _Victim:
    """A run on the command line. Whenever its driver is struck, the same command is given again."""

    def __init__(self, folder: Path, settings: list[str], chance: random.Random, tally: Tally) -> None:
        self._path, self._output, self._settings = str(folder / "run"), folder / "output", settings
        self._chance, self._tally = chance, tally
        self.seen: set[str] = set()
        """Every file of rows that was ever seen committed."""
        self.family: set[psutil.Process] = set()
        self._frozen: list[psutil.Popen] = []
        self._launch()

    def strike(self, role: str, number: signal.Signals) -> float:
        """Signal a process of `role`, if there is one, after a random pause. Returns when."""
        time.sleep(self._chance.uniform(0, 2))
        self.family |= set(children := self._driver.children(recursive=True))
        victims = [self._driver] if role == "driver" else [p for p in children if _has_role(p, role)]
        with suppress(psutil.NoSuchProcess, IndexError):
            victims[int(self._chance.random() * len(victims))].send_signal(number)
            self._tally.sent[f"{number.name} to the {role}"] += 1
        if role == "driver":
            self._frozen += [self._driver] * (number == signal.SIGSTOP)
            self._launch()
        return time.time()

    def advance(self, steps: int = 1) -> None:
        """Wait for `steps` to be planned and trained from now on."""
        since = time.time()
        history = self._until(lambda h: h.step >= steps and h.plans[h.step - steps + 1].time > since)
        self.seen.update(part.file.path for part in history.parts)

    def rejoined(self, since: float) -> float:
        def joins(history: History) -> list[float]:
            return [event.time for event in history.incidents if event.time > since and "joined" in event.message]

        return joins(self._until(joins))[0]

    def thaw(self) -> None:
        """Wake each frozen driver. One of two is fenced: the older, unless it was frozen before it took the run."""
        while self._frozen:
            older, deadline = self._frozen[-1], time.monotonic() + PATIENCE
            older.send_signal(signal.SIGCONT)
            while older.poll() is None and self._driver.poll() is None:
                assert time.monotonic() < deadline, "two drivers are writing one run"
                time.sleep(0.1)
            statuses = older.returncode, self._driver.returncode
            assert 1 in statuses, f"{self._tail()}\nThe older and the newer driver have the statuses {statuses}"
            with suppress(psutil.NoSuchProcess):
                self._frozen.pop().kill()
            if self._driver.poll() is not None:
                self._launch()
                self.advance()

    def finish(self, more: int) -> int:
        """Stop the run, resume it for `more` steps, and return how many it then has."""
        self._driver.terminate()
        self._driver.wait()
        self._launch(steps := storage.open_run(self._path).step + more)
        assert self._driver.wait(PATIENCE) == 0, self._tail()
        return steps

    def close(self) -> None:
        for process in (self._driver, *self._frozen):
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def _launch(self, steps: int = 10**6) -> None:
        command = [sys.executable, "-X", "faulthandler", "-m", "training.run", *self._settings]
        command += [f"run.dir={self._path}", f"run.steps={steps}"]
        with self._output.open("a") as output:
            self._driver = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT)

    def _until(self, condition: Callable[[History], object]) -> History:
        deadline, history = time.monotonic() + PATIENCE, None
        while not (history and condition(history)):
            assert self._driver.poll() is None and time.monotonic() < deadline, self._tail()
            time.sleep(0.1)
            if history:
                history.refresh()
            elif read_record(Folder(self._path)):
                history = History(Folder(self._path))
        return history

    def _tail(self) -> str:
        return self._output.read_text()[-4000:]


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


def _has_role(process: psutil.Process, role: str) -> bool:
    with suppress(psutil.Error):
        return "dataflow.worker" in (command := process.cmdline()) and command[-1].startswith(role)
    return False
