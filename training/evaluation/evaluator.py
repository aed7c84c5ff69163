"""Evaluations of a run's models. Jobs start in step order, and their results are reported in step order."""

import asyncio
import math
import tempfile
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import count, islice
from pathlib import Path

from rollout.data.prompts import Prompts
from rollout.model.source import starting_folder
from rollout.player import Batch, Draw, WrittenBatch
from rollout.records import Sampling
from rollout.weights.updates import Export, Update
from storage import layout, tables
from storage.errors import InputError, RunError
from storage.events import Evaluation, Metric, Part, Saved
from storage.history import History
from storage.models import ADAPTER, ADAPTER_CONFIG
from storage.writer import FencedError
from training.evaluation import harness
from training.inputs import Inputs
from training.metrics import as_metrics, evaluation_metrics
from training.monitoring.progress import SAMPLE_ROWS, Evaluated, Progress
from training.workers.failures import WorkError
from training.workers.generators import GeneratorPool


def pending(history: History, every: bool = False) -> dict[int, Saved | None]:
    """The models that are due, or else `every` one, with no result or failure yet. Step 0's has no files."""
    due: dict[int, Saved | None] = {0: None}
    due |= {step: saved for step, saved in sorted(history.saved["model"].items()) if saved.evaluate or every}
    return {step: saved for step, saved in due.items() if not history.evaluations.finished(step)}


class Evaluator:
    """Owns the queue of evaluations. Each of `pools` takes one at a time, unless `eval.command` does the work."""

    def __init__(self, inputs: Inputs, history: History, pools: Sequence[GeneratorPool], progress: Progress) -> None:
        self._inputs, self._config, self._progress = inputs, inputs.config.eval, progress
        self._history, self._folder = history, history.folder
        # None stands for a run of the command.
        self._free: deque[GeneratorPool | None] = deque(
            [None] * self._config.max_concurrent if self._config.command else pools
        )
        self._turns = asyncio.Semaphore(len(self._free))
        self.borrows_generators = any(pool and pool.essential for pool in self._free)
        """Whether it has no workers or programs of its own, so that the generators are busy while it works."""
        self._unreported = {step for step, latest in history.evaluations.latest.items() if latest.state == "done"}
        self._unfinished: set[int] = set()

    async def evaluate(self, step: int, model: Saved | None) -> None:
        """Evaluate the `model` of `step`, unless another process does. With None, the workers hold it already."""
        self._unfinished.add(step)
        async with self._turns:
            pool = self._free.popleft()
            try:
                await self._job(step, model, pool)
                if pool and model:
                    # That model may now be pruned.
                    await pool.release_export()
            finally:
                self._free.append(pool)
        self._unfinished.discard(step)
        self.report_finished()

    def report_finished(self) -> None:
        """Report each result that no earlier job is still ahead of, and commit that it was."""
        evaluations, earliest = self._history.evaluations, min(self._unfinished, default=math.inf)
        for step in sorted(step for step in self._unreported if step < earliest):
            self._unreported.remove(step)
            result = evaluations.done[step]
            if evaluations.commit(Evaluation(step=step, state="logged"), after=result):
                rows = [(part.file, row) for part in result.parts[:1] for row in range(min(part.rows, SAMPLE_ROWS))]
                self._progress.report(Evaluated(step, result.metrics, rows))

    async def _job(self, step: int, model: Saved | None, pool: GeneratorPool | None) -> None:
        evaluations = self._history.evaluations
        evaluations.refresh()
        before, leftovers = evaluations.latest.get(step), self._files_of(step)
        claim = Evaluation(step=step, state="running")
        if evaluations.finished(step) or not evaluations.commit(claim, after=before):
            return
        # The claim has fenced whoever wrote these.
        self._folder.remove(leftovers)
        result = await self._result(step, model, pool)
        written, kept = self._files_of(step), [f.path for f in result.committed() if not layout.is_shared(f.path)]
        if not evaluations.commit(result, after=claim):
            self._folder.remove(kept)
            return
        self._folder.remove(sorted(set(written) - set(kept)))
        if result.state == "done":
            self._unreported.add(step)

    async def _result(self, step: int, model: Saved | None, pool: GeneratorPool | None) -> Evaluation:
        try:
            metrics, parts = await self._sample(step, model, pool) if pool else (await self._command(step, model), [])
            files = [tables.write_metrics(self._folder, "evals", step, metrics)]
            return Evaluation(step=step, state="done", metrics=metrics, parts=parts, files=files)
        except RunError as error:
            # What ends the whole run leaves this job interrupted, so that a resume takes it up.
            if isinstance(error, FencedError) or (pool and pool.essential and not isinstance(error, WorkError)):
                raise
            self._progress.warn(f"the evaluation of step {step} failed: {error}")
            return Evaluation(step=step, state="failed", error=str(error))

    def _files_of(self, step: int) -> list[str]:
        """What this run's evaluators have written for `step`, whole or staged."""
        folders = (tables.new_path(table, step).rpartition("/")[0] for table in layout.EVALUATION_TABLES)
        paths = (path for at in folders for path in self._folder.walk(at) if self._history.has_signed(path))
        return [path for path in paths if path.rpartition("/")[2].lstrip(".").startswith(f"{step:06}-")]

    def _new_output(self, step: int) -> str:
        """What an earlier attempt's command left is not ours to delete, nor to be read as this one's result."""
        taken = {name.removesuffix(".log") for name in self._folder.names("logs")}
        names = (f"eval-{step:06}" + f"-{attempt}" * (attempt > 1) for attempt in count(1))
        return f"logs/{next(name for name in names if name not in taken)}"

    async def _sample(self, step: int, model: Saved | None, pool: GeneratorPool) -> tuple[list[Metric], list[Part]]:
        await pool.load_weights(step, Update(Export(_weight_files(model))) if model and pool.version != step else None)
        metrics, parts = [], []
        for number, (name, prompts) in enumerate(self._inputs.eval_sets.items()):
            written = await self._play(step, number, prompts, pool)
            groups = [group for batch in written for group in batch.groups]
            errors = [error for group in groups for error in group.errors()]
            if errors and not any(group.rewards() for group in groups):
                raise WorkError(f"no episode of {name} could be scored. The last error:\n{errors[-1]}")
            numbers = evaluation_metrics(groups, self._config.samples) | {"skipped_prompts": len(prompts) - len(groups)}
            metrics += as_metrics(numbers, name)
            parts += [batch.part for batch in written]
        return metrics, parts

    async def _play(self, step: int, set_number: int, prompts: Prompts, pool: GeneratorPool) -> list[WrittenBatch]:
        """Sample and score one data set. Only two batches for each generator are in memory at a time."""
        config, rollout, run_id = self._config, self._inputs.config.rollout, self._history.record.run_id
        temperature = float(config.samples > 1) if config.temperature is None else config.temperature
        size = max(1, min(rollout.max_batch // config.samples, math.ceil(len(prompts) / pool.shares)))

        def batch_from(start: int) -> Batch:
            try:
                chosen = [n for n in range(start, min(start + size, len(prompts))) if self._inputs.fits(prompts, n)]
            except InputError as error:
                raise WorkError(str(error)) from None
            return Batch(
                folder=self._folder,
                run_id=run_id,
                prefix=f"{run_id}-e{step}.{set_number}",
                split="eval",
                version=step,
                sampling=Sampling(config.max_new_tokens or rollout.max_new_tokens, temperature, config.top_p),
                group_size=config.samples,
                draws=[Draw(n, 0, prompts[n]) for n in chosen],
            )

        batches, written = map(batch_from, range(0, len(prompts), size)), list[WrittenBatch]()
        while wave := list(islice(batches, 2 * pool.shares)):
            calls = [pool.generate(batch, exclusive=True) for batch in wave if batch.draws]
            # All of them end before the job does, so that none is still sampling when the generators get other weights.
            for result in await asyncio.gather(*calls, return_exceptions=True):
                if isinstance(result, BaseException):
                    raise result
                written.append(result)
        return written

    async def _command(self, step: int, saved: Saved | None) -> list[Metric]:
        folder, pins, name = self._folder, self._inputs.pins, self._new_output(step)
        with ExitStack() as stack:
            model = str(starting_folder(pins.model, pins.revision))
            if saved:
                paths = [file.path for file in saved.files if file.path.rpartition("/")[0] == saved.path]
                model = str(Path((await asyncio.to_thread(stack.enter_context, folder.local(paths)))[0]).parent)
            # In the run directory if that can be, since a command under srun writes from another machine.
            output = Path(
                folder.at(name) if folder.is_local else f"{stack.enter_context(tempfile.TemporaryDirectory())}/out"
            )
            output.mkdir(parents=True, exist_ok=True)
            log = output.with_suffix(".log")
            try:
                return await harness.run(self._config, step, model, output, log)
            except RunError as error:
                raise RunError(f"{error}; its output is in {folder.url}/{name}.log") from None
            finally:
                if not folder.is_local and log.exists():
                    folder.share(log, f"{name}.log")


def _weight_files(model: Saved) -> list[str]:
    """What an engine loads of a saved model: its adapter if it has one, and otherwise all of its weights."""
    paths = [file.path for file in model.files]
    adapter = [path for path in paths if path.endswith((f"/adapter/{ADAPTER}", f"/adapter/{ADAPTER_CONFIG}"))]
    return adapter or [path for path in paths if path.endswith(".safetensors")]
