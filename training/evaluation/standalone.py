"""Evaluation with no training: of one model into a run of its own, or of a run's models as they appear."""

import asyncio
import time
from collections.abc import Sequence

from dataflow.placement import GENERATOR, Needs
from rollout.worker import RolloutWorker
from storage.errors import InputError, RunError
from storage.events import Record
from storage.folder import Folder
from storage.history import History
from storage.writer import check_new
from training.evaluation.evaluator import Evaluator, pending
from training.inputs import Inputs
from training.monitoring import trackers
from training.session import Session, background
from training.workers.cluster import FailurePolicy, open_run_cluster
from training.workers.generators import Generators

POLL_SECONDS = 1.0


class StandaloneEvaluation:
    """With `watched`, the results go into that run. Otherwise the model is step 0 of a new one in `folder`."""

    def __init__(
        self, inputs: Inputs, folder: Folder, watched: History | None = None, source: str | None = None
    ) -> None:
        if not inputs.evaluates:
            raise InputError("there is nothing to evaluate on: set data.eval to a file of prompts")
        if watched is None:
            check_new(folder)
        self._inputs, self._watched, self._source = inputs, watched, source
        self.session = Session(folder, 0)

    async def run(self) -> None:
        config, session = self._inputs.config, self.session
        count = 0 if config.eval.command else config.eval.workers or None
        needs = Needs({GENERATOR: count}, config.rollout.tensor_parallel)
        where = (session.folder, f"{session.folder.url}#eval", session.progress)
        async with open_run_cluster(config.cluster, None, needs, *where) as site, background() as tasks:
            workers, setup = site.layout.roles[GENERATOR], self._inputs.worker_setup(session.folder)
            count = min(len(workers), config.eval.max_concurrent if self._watched else 1)
            budget = FailurePolicy(site)
            lanes = [
                Generators(site, budget, GENERATOR, workers[n::count], RolloutWorker, setup, False)
                for n in range(count)
            ]
            await asyncio.gather(*(lane.start() for lane in lanes))
            history = self._watched
            if history is None:
                _, history = session.open(self._inputs.record(Record(command="eval", source=self._source)), site)
            session.opened.set()
            tracked = trackers.Trackers(config, history.folder, history.record.run_id, session.progress, own_run=True)
            session.afterwards.enter_context(tracked)
            for lane in lanes:
                tasks.create_task(lane.recruit(tasks))
            session.progress.doing = "evaluate"
            await self._follow(history, lanes or [None] * config.eval.max_concurrent, tasks)
            for lane in lanes:
                await lane.flush()

    async def _follow(self, history: History, lanes: Sequence[Generators | None], tasks: asyncio.TaskGroup) -> None:
        evaluator = Evaluator(self._inputs, history.folder, history.record.run_id, lanes, self.session.progress)
        evaluator.flush()
        began, jobs = time.time(), dict[int, asyncio.Task[None]]()
        while True:
            history.refresh()
            due = pending(history, every=True)
            for step, saved in due.items():
                # A claim from before this process began was interrupted. A later one is another evaluator's.
                claim = history.evaluations.latest.get(step)
                taken = claim and began < claim.time > time.time() - self._inputs.config.eval.timeout
                if step not in jobs and not taken:
                    jobs[step] = tasks.create_task(evaluator.evaluate(step, saved))
            over = not self._watched or (history.ended and history.ended.status != "stopped")
            if over and not due and all(job.done() for job in jobs.values()):
                break
            await asyncio.sleep(POLL_SECONDS if self._watched and not due else 0.1)
        if not self._watched and (error := history.evaluations.latest[0].error):
            raise RunError(error)
