"""Where a step's plan comes from: fresh groups, replayed ones, or both."""

import asyncio

from storage.events import Planned
from storage.folder import Folder
from storage.history import History
from storage.ledger import write_ledger
from storage.plan import Plan
from storage.writer import Writer
from training.inputs import Inputs
from training.planning.assembly import make_plan
from training.planning.curriculum import Curriculum
from training.planning.feed import Feed, Taken
from training.planning.replay import Replay
from training.planning.selection import Selection
from training.workers.cluster import RunCluster
from training.workers.generators import Generators


class Planner:
    def __init__(self, inputs: Inputs, folder: Folder, history: History | None) -> None:
        """Checks the queries and the other runs that the config names. `history` is that of a run to resume."""
        self._inputs, self._folder, config = inputs, folder, inputs.config
        self._selection = Selection(config.train.objective.advantage, inputs.code, config.filter.groups)
        self._curriculum = Curriculum(config, len(inputs.prompts)) if inputs.prompts else None
        self._replay = Replay(inputs, self._selection, folder) if config.replayed_per_step else None
        if self._replay and not inputs.prompts:
            self._replay.check_offline(history)
        self._feed: Feed | None = None

    async def begin(
        self,
        site: RunCluster,
        writer: Writer,
        history: History,
        generators: Generators | None,
        tasks: asyncio.TaskGroup,
    ) -> None:
        self._progress, self._cursor = site.progress, history.cursor
        if self._replay:
            self._replay.resume(history)
            await self._replay.copy_in(site, writer, history)
        if self._curriculum and generators:
            self._curriculum.resume(history, (prompt.id for prompt in self._inputs.prompts or ()))
            parts = (generators, self._selection, self._curriculum, site.progress, tasks, history)
            self._feed = Feed(self._inputs, writer, *parts)

    def execution(self, step: int) -> None:
        return None

    def release(self) -> None:
        if self._feed:
            self._feed.release()

    async def plan(self, step: int) -> tuple[Planned, Plan]:
        with self._progress.phase("generate"):
            taken = await self._feed.take(step) if self._feed else Taken([], self._cursor, 0)
        with self._progress.phase("plan"):
            verdicts, fresh = list(taken.verdicts), [verdict.group for verdict in taken.verdicts]
            if self._replay:
                verdicts += self._replay.take(step)
                self._replay.observe(fresh)
            retired, restored = self._curriculum.observe(fresh, taken.cursor) if self._curriculum else ([], [])
            counts = {"skipped_prompts": float(taken.overlong)}
            counts["retired_prompts"] = self._curriculum.retired if self._curriculum else 0
            plan = make_plan(step, self._inputs.config, self._inputs.code.files, verdicts, counts)
            file, ledger = plan.write(self._folder), write_ledger(self._folder, step, verdicts)
            return Planned(
                step=step, plan=file, ledger=ledger, cursor=taken.cursor, retired=retired, restored=restored
            ), plan
