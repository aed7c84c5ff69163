"""Fresh groups for each step: drawn from the prompts, admitted under the staleness budget, rolled out and committed."""

import asyncio
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass

from dataflow.admission import Admission
from rollout.data.prompts import Prompts
from rollout.records import Sampling
from rollout.worker import Batch, Draw, WrittenBatch
from storage.errors import RunError
from storage.events import Generated
from storage.groups import Group, read_groups
from storage.history import History
from storage.ledger import Verdict
from storage.writer import Writer
from training.inputs import Inputs
from training.monitoring.progress import Progress
from training.planning.curriculum import Curriculum
from training.planning.selection import Selection
from training.workers.generators import Generators

BROKEN_STEPS = 3
ERRORS_SHOWN = 3


@dataclass
class Taken:
    verdicts: list[Verdict]
    cursor: int
    overlong: int
    """How many prompts on the way there were too long."""


class Feed:
    def __init__(
        self,
        inputs: Inputs,
        writer: Writer,
        generators: Generators,
        selection: Selection,
        curriculum: Curriculum,
        progress: Progress,
        tasks: asyncio.TaskGroup,
        history: History,
    ) -> None:
        self._inputs, self._writer, self._generators, self._selection = inputs, writer, generators, selection
        self._curriculum, self._progress, self._tasks = curriculum, progress, tasks
        self._config = config = inputs.config
        self._staleness = config.rollout.max_staleness or 0
        self.cursor, steps = history.cursor, config.run.steps - max(history.plans, default=0)
        waiting = [part for part in history.parts if any(position >= self.cursor for position in part.positions)]
        stored = read_groups(writer.folder, waiting, writer.record.run_id)
        self._stored = {group.position: group for group in stored if group.position >= self.cursor}
        self._groups_each = max(1, config.rollout.max_concurrent // config.rollout.group_size)
        self.admission = Admission(config.fresh_per_step, self._staleness, steps, self._groups_each * generators.size)
        assert inputs.prompts
        self._draws = self._stream(inputs.prompts)
        # In the order of admission: each group, the overlong prompts before it, and whether it was found stored.
        self._queue: deque[tuple[asyncio.Future[Group], int, bool]] = deque()
        self._admitted = asyncio.Event()
        self._written: list[tuple[WrittenBatch, list[asyncio.Future[Group]]]] = []
        self._broken_steps = BROKEN_STEPS - 1
        self._errors_shown: set[str] = set()
        self._spoiled = ("stale", "failed") if history.failed_since_plan else ("stale",)
        self._open = False

    def release(self) -> None:
        """The generators hold the next version. The first call says that they hold the one that the run resumes at."""
        if self._open:
            self.admission.release()
        self._open = True
        self._admit_early()

    async def take(self, step: int) -> Taken:
        """The next groups in the order of admission, up to a batch of them that count."""
        batch = self.admission.batch
        taken, spare = Taken([], self.cursor, 0), self._config.filter.max_refill * batch
        while sum(not verdict.replaced for verdict in taken.verdicts) < batch:
            while not self._queue:
                self._admitted.clear()
                self._admit()
                await self._admitted.wait()
            future, overlong, found = self._queue.popleft()
            verdict = self._selection.judge(await future, step - 1 - self._staleness)
            # What an earlier driver's settings or bugs spoiled must not cost this one a step.
            verdict.replaced = found and verdict.fate in self._spoiled
            if self._config.refill and verdict.fate != "trained" and spare and not verdict.replaced:
                verdict.replaced, spare = True, spare - 1
            if verdict.replaced:
                self.admission.refund()
                self._admit_early()
            taken.verdicts.append(verdict)
            taken.cursor, taken.overlong = verdict.group.position + 1, taken.overlong + overlong
        self.cursor = taken.cursor
        self._report(step, taken.verdicts, starved=not spare)
        return taken

    def _admit_early(self) -> None:
        # A synchronous run admits only when its queue is empty, so that timing never decides who shares a batch.
        if self._staleness:
            self.admission.max_running = self._groups_each * max(self._generators.size, self._generators.present)
            self._admit()

    def _admit(self) -> None:
        draws: list[tuple[Draw, asyncio.Future[Group]]] = []
        while self._open and self.admission.room() > 0:
            (draw, overlong), future = next(self._draws), asyncio.get_running_loop().create_future()
            self.admission.submit()
            self._queue.append((future, overlong, draw.position in self._stored))
            self._admitted.set()
            if draw.position in self._stored:
                future.set_result(self._stored.pop(draw.position))
                self.admission.accept()
            else:
                draws.append((draw, future))
        for together in [[draw] for draw in draws] if self._staleness else [draws] * bool(draws):
            self._tasks.create_task(self._roll(together))

    async def _roll(self, draws: list[tuple[Draw, asyncio.Future[Group]]]) -> None:
        rollout, run_id = self._config.rollout, self._writer.record.run_id
        count = min(self._generators.size, len(draws))
        sampling = Sampling(rollout.max_new_tokens, rollout.temperature, rollout.top_p)
        cuts = [draws[len(draws) * n // count : len(draws) * (n + 1) // count] for n in range(count)]
        common = (self._writer.folder, run_id, run_id, "train", self._generators.version, sampling, rollout.group_size)
        batches = [Batch(*common, [draw for draw, _ in cut]) for cut in cuts]
        written = await asyncio.gather(*(self._generators.roll(batch, not self._staleness) for batch in batches))
        self._written += zip(written, ([future for _, future in cut] for cut in cuts), strict=True)
        # Whatever else finishes in this turn of the event loop shares the commit.
        await asyncio.sleep(0)
        ready, self._written = self._written, []
        if ready:
            self._writer.commit(Generated(parts=[one.part for one, _ in ready]))
        for one, futures in ready:
            self.admission.accept(len(futures))
            for future, group in zip(futures, one.groups, strict=True):
                if not future.done():
                    future.set_result(group)
        self._admit_early()

    def _stream(self, prompts: Prompts) -> Iterator[tuple[Draw, int]]:
        """Every place in the stream has its prompt, drawn or not, so a resumed run finds its stored groups by place."""
        epoch, start = divmod(self.cursor, len(prompts))
        overlong = passed_over = 0
        while True:
            order = prompts.order(self._config.run.seed, epoch)
            for offset in range(start, len(prompts)):
                draw = Draw(epoch * len(prompts) + offset, epoch, prompts[int(order[offset])])
                passed_over += 1
                if draw.position not in self._stored:
                    # After an epoch's worth with nothing to draw, any prompt will do.
                    if passed_over <= len(prompts) and self._curriculum.skips(draw.prompt.id, draw.position):
                        continue
                    if not self._inputs.fits(draw.prompt):
                        overlong += 1
                        continue
                yield draw, overlong
                overlong = passed_over = 0
            epoch, start = epoch + 1, 0

    def _report(self, step: int, verdicts: list[Verdict], starved: bool) -> None:
        groups = [verdict.group for verdict in verdicts]
        errors = [error for group in groups for error in group.errors()]
        scored = any(group.rewards() for group in groups)
        self._broken_steps = self._broken_steps + 1 if errors and not scored else 0
        if self._broken_steps >= BROKEN_STEPS:
            raise RunError(f"no episode of step {step} could be scored. The last error:\n{errors[-1]}")
        for error in errors:
            kind = error.splitlines()[-1].partition(":")[0]
            if kind not in self._errors_shown and len(self._errors_shown) < ERRORS_SHOWN:
                self._progress.warn(f"step {step}: {len(errors)} episode(s) are unscored, one because of:\n{error}")
                self._errors_shown.add(kind)
        fates = Counter(verdict.fate for verdict in verdicts)
        if starved and fates["trained"] < self.admission.batch:
            self._progress.warn(
                f"step {step} starves: it refilled up to filter.max_refill, and its {len(verdicts)} groups were "
                f"{', '.join(f'{count} {fate}' for fate, count in fates.most_common())}. "
                "no_signal means that a group's rewards were all equal: the prompts are too hard or too easy."
            )
