"""Evaluations of a run's models. Jobs start in step order, and their results are logged in step order."""

import asyncio
import math
import tempfile
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from rollout.engines.config import ADAPTER
from rollout.records import Sampling
from rollout.worker import Batch, Draw
from storage import tables
from storage.errors import RunError
from storage.events import Evaluation, Metric, Part, Saved
from storage.folder import Folder
from storage.groups import Group
from storage.history import Evaluations, History
from storage.models import model_folder
from storage.writer import FencedError
from training.evaluation import harness
from training.inputs import Inputs
from training.metrics import as_metrics, evaluation_metrics
from training.monitoring.progress import SAMPLE_ROWS, Evaluated, Progress
from training.workers.generators import Generators


class _UnscoredError(RunError):
    pass


def pending(history: History, every: bool = False) -> dict[int, Saved | None]:
    """The models that are due, or else `every` one, with no result or failure yet. Step 0's has no files."""
    due: dict[int, Saved | None] = {0: None}
    due |= {step: saved for step, saved in sorted(history.saved["model"].items()) if saved.evaluate or every}
    return {step: saved for step, saved in due.items() if not history.evaluations.finished(step)}


class Evaluator:
    """Each lane takes one job at a time: a set of generators, or None for a run of `eval.command`."""

    def __init__(
        self,
        inputs: Inputs,
        folder: Folder,
        run_id: str,
        lanes: Sequence[Generators | None],
        progress: Progress,
    ) -> None:
        self._inputs, self._folder, self._run_id, self._progress = inputs, folder, run_id, progress
        self._config = inputs.config.eval
        self.results = Evaluations(folder)
        self.results.refresh()
        self._lanes: deque[Generators | None] = deque(lanes)
        self._turns = asyncio.Semaphore(len(lanes))
        self._unlogged = {step for step, latest in self.results.latest.items() if latest.state == "done"}
        self._open: set[int] = set()

    async def evaluate(self, step: int, saved: Saved | None) -> None:
        self._open.add(step)
        async with self._turns:
            lane = self._lanes.popleft()
            try:
                await self._job(step, saved, lane)
                if lane and saved:
                    # That model may now be pruned.
                    await lane.withdraw(saved.path)
            finally:
                self._lanes.append(lane)
        self._open.discard(step)
        self.flush()

    def flush(self) -> None:
        """Log each result that no earlier job is still ahead of."""
        for step in sorted(step for step in self._unlogged if step < min(self._open, default=math.inf)):
            self._unlogged.remove(step)
            result = self.results.done[step]
            if self.results.commit(Evaluation(step=step, state="logged"), after=result):
                rows = [(part.file, row) for part in result.parts[:1] for row in range(min(part.rows, SAMPLE_ROWS))]
                self._progress.report(Evaluated(step, result.metrics, rows))

    async def _job(self, step: int, saved: Saved | None, lane: Generators | None) -> None:
        self.results.refresh()
        before, leftovers = self.results.latest.get(step), self._files_of(step)
        claim = Evaluation(step=step, state="running")
        if self.results.finished(step) or not self.results.commit(claim, after=before):
            return
        # The claim has fenced whoever wrote these.
        self._folder.remove(leftovers)
        parts: list[Part] = []
        try:
            metrics = await (self._sample(step, saved, lane, parts) if lane else self._command(step, saved))
            files = [tables.write_metrics(self._folder, "evals", step, metrics)]
            result = Evaluation(step=step, state="done", metrics=metrics, parts=parts, files=files)
        except RunError as error:
            # What ends the whole run leaves this job interrupted, so that a resume takes it up.
            if isinstance(error, FencedError) or (lane and lane.essential and not isinstance(error, _UnscoredError)):
                raise
            result = Evaluation(step=step, state="failed", error=str(error))
            self._progress.warn(f"the evaluation of step {step} failed: {error}")
        written = self._files_of(step)
        if self.results.commit(result, after=claim):
            self._folder.remove(sorted(set(written) - {file.path for file in result.committed()}))
            self._unlogged |= {step} if result.state == "done" else set()
        else:
            self._folder.remove([file.path for file in result.committed()])

    def _files_of(self, step: int) -> list[str]:
        folders = (tables.new_path(table, step).rpartition("/")[0] for table in ("trajectories/eval", "evals"))
        return [
            f"{at}/{name}" for at in folders for name in self._folder.names(at) if name.lstrip(".")[:7] == f"{step:06}-"
        ]

    async def _sample(self, step: int, saved: Saved | None, lane: Generators, parts: list[Part]) -> list[Metric]:
        paths = [file.path for file in saved.files] if saved and lane.version != step else []
        adapter = [path for path in paths if path.endswith((f"/adapter/{ADAPTER}", "/adapter/adapter_config.json"))]
        await lane.update(step, adapter or [path for path in paths if path.endswith(".safetensors")])
        config, rollout = self._config, self._inputs.config.rollout
        temperature = float(config.samples > 1) if config.temperature is None else config.temperature
        sampling = Sampling(config.max_new_tokens or rollout.max_new_tokens, temperature, config.top_p)
        metrics = []
        for number, (name, prompts) in enumerate(self._inputs.eval_sets.items()):
            size = max(1, min(rollout.max_batch // config.samples, -(-len(prompts) // lane.size)))
            common = (self._folder, self._run_id, f"{self._run_id}-e{step}.{number}", "eval", step, sampling)
            starts, groups = range(0, len(prompts), size), list[Group]()
            for wave in (starts[n : n + 2 * lane.size] for n in range(0, len(starts), 2 * lane.size)):
                cuts = [
                    [Draw(n, 0, prompts[n]) for n in range(start, min(start + size, len(prompts)))] for start in wave
                ]
                batches = [
                    Batch(*common, config.samples, [d for d in cut if self._inputs.fits(d.prompt)]) for cut in cuts
                ]
                for written in await asyncio.gather(*(lane.roll(batch, True) for batch in batches if batch.draws)):
                    parts.append(written.part)
                    groups += written.groups
            errors = [error for group in groups for error in group.errors()]
            if errors and not any(group.rewards() for group in groups):
                raise _UnscoredError(f"no episode of {name} could be scored. The last error:\n{errors[-1]}")
            numbers = evaluation_metrics(groups, config.samples) | {"skipped_prompts": len(prompts) - len(groups)}
            metrics += as_metrics(numbers, name)
        return metrics

    async def _command(self, step: int, saved: Saved | None) -> list[Metric]:
        folder, pins, name = self._folder, self._inputs.pins, f"logs/eval-{step:06}"
        with ExitStack() as stack:
            model = str(model_folder(pins.model, pins.revision))
            if saved:
                paths = [file.path for file in saved.files if file.path.rpartition("/")[0] == saved.path]
                model = str(Path((await asyncio.to_thread(stack.enter_context, folder.local(paths)))[0]).parent)
            # In the run directory if that can be, since a command under srun writes from another machine.
            output = Path(
                folder.at(name) if folder.is_local else f"{stack.enter_context(tempfile.TemporaryDirectory())}/out"
            )
            folder.remove(folder.walk(name))
            output.mkdir(parents=True, exist_ok=True)
            log = output.with_suffix(".log")
            try:
                return await harness.run(self._config, step, model, output, log)
            except RunError as error:
                raise RunError(f"{error}; its output is in {folder.url}/{name}.log") from None
            finally:
                if not folder.is_local and log.exists():
                    folder.share(log, f"{name}.log")
