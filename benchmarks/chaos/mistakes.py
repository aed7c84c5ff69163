"""What a user gets wrong during a run, and then mends. Each mistake checks what Rollbook says about it."""

import shlex
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from benchmarks.chaos.victim import Victim

BROKEN = "a mistake of the user's"
PROJECT = {
    "task.py": """import asyncio

from . import parts


async def agent(prompt, env, start):
    trajectory = start(prompt.messages)
    # The pause keeps work in flight when a fault comes.
    await asyncio.sleep(0.3 * parts.share(await trajectory.generate()))
    return trajectory


def reward(completion):
    return parts.score(completion)


def loss(tokens):
    return -parts.weight(tokens) * tokens.logprobs
""",
    "parts.py": """import zlib


def share(text):
    return zlib.crc32(text.encode()) / 2**32


def weight(tokens):
    return tokens.advantages


score = share
""",
}


class User:
    """Owns a project of two files, a copy of the model, and the files that they have put into the run."""

    def __init__(self, folder: Path, model: str) -> None:
        (project := folder / "project").mkdir(parents=True)
        for name, text in PROJECT.items():
            (project / name).write_text(text)
        self._folder, self._parts = folder, project / "parts.py"
        self._model = Path(shutil.copytree(model, folder / "model"))
        keys = {"rollout.agent": "agent", "reward.functions": "reward", "train.loss": "loss"}
        self.settings = [
            f"model.name={self._model}",
            *(f"{key}={project}/task.py:{name}" for key, name in keys.items()),
        ]
        self.strays: list[Path] = []
        self.broke_the_reward = False

    def leave_files(self, run: Victim) -> None:
        """Beside Rollbook's own, inside a checkpoint that is going to be pruned, and behind a link."""
        checkpoint = run.until(lambda history: history.newest("checkpoint")).newest("checkpoint")
        assert checkpoint
        root = Path(run.path)
        for name in ("models/keep-12/config.json", "checkpoints/backup/notes", f"{checkpoint.path}/README.md"):
            self.strays.append(root / name)
        self.strays.append(self._folder / "elsewhere/model.safetensors")
        for path in self.strays:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(path.name)
        (root / "models/linked").symlink_to(self._folder / "elsewhere")

    def edit_a_module(self, run: Victim) -> None:
        run.stop()
        self._parts.write_text(f"{self._parts.read_text()}# An edit that changes no result.\n")
        run.launch()
        run.advance()
        assert "parts.py has changed" in run.printed(), run.tail()

    def break_an_import(self, run: Victim) -> None:
        with self._running_with(run, "def unfinished("):
            assert "parts.py" in run.ends_with(2), run.tail()
        run.launch()
        run.advance()

    def break_the_loss(self, run: Victim) -> None:
        self._break_and_mend(run, "weight")

    def break_the_reward(self, run: Victim) -> None:
        self._break_and_mend(run, "score")
        self.broke_the_reward = True

    def hide_the_model(self, run: Victim) -> None:
        """A generator dies, and its replacement finds no model. Training goes on with the other."""
        # A driver's first step comes once every generator has loaded, which no step after a burst of signals need.
        run.stop()
        run.launch()
        run.advance()
        hidden, since, (lost, kept) = self._model.rename(self._folder / "hidden"), time.time(), run.workers("generator")
        lost.kill()
        run.until(lambda history: any(i.time > since and "It is not used" in i.message for i in history.incidents))
        run.advance()
        hidden.rename(self._model)
        for refused in set(run.workers("generator")) - {kept}:
            with suppress(psutil.NoSuchProcess):
                refused.kill()
        run.rejoined(since)

    def _break_and_mend(self, run: Victim, function: str) -> None:
        """The run stops with the traceback, and goes on by the command that it prints."""
        with self._running_with(run, f"def {function}(_):\n    raise ValueError({BROKEN!r})"):
            printed = run.ends_with(1)
        assert BROKEN in printed, run.tail()
        run.type(shlex.split(printed.rpartition(": rollbook ")[2].partition("\n")[0]))
        run.advance()
        assert BROKEN not in run.printed(), run.tail()

    @contextmanager
    def _running_with(self, run: Victim, code: str) -> Iterator[None]:
        run.stop()
        sound = self._parts.read_text()
        self._parts.write_text(f"{sound}\n{code}\n")
        run.launch()
        yield
        self._parts.write_text(sound)


MISTAKES: dict[str, Callable[[User, Victim], None]] = {
    "stray files": User.leave_files,
    "a worker with no model": User.hide_the_model,
    "a loss that raises": User.break_the_loss,
    "an edited module": User.edit_a_module,
    "a module that does not import": User.break_an_import,
    "a reward that raises": User.break_the_reward,
}
