"""Evaluation with no training: of one model into a run of its own, or of a run's models as they appear."""

import asyncio
import time

from dataflow.placement import EPISODES, GENERATOR, Needs
from storage.errors import InputError, RunError
from storage.events import Record
from storage.folder import Folder
from storage.history import History
from storage.writer import check_new
from training.evaluation.evaluator import Evaluator, pending
from training.inputs import Inputs
from training.monitoring.trackers import Trackers
from training.session import Session, background
from training.workers.cluster import open_run_cluster
from training.workers.failures import FailurePolicy
from training.workers.roles import RolePools

POLL_SECONDS = 1.0


class StandaloneEvaluation:
    """What `rollbook eval` runs. It owns a cluster of generators and an evaluator, and has no trainer.

    With `watched`, the results go into that run. Otherwise the model is step 0 of a new one in `folder`.
    """

    def __init__(
        self, inputs: Inputs, folder: Folder, watched: History | None = None, source: str | None = None
    ) -> None:
        if not inputs.evaluates:
            raise InputError(
                " ".join(inputs.warnings) or "there is nothing to evaluate on: set data.eval to a file of prompts"
            )
        if watched is None:
            check_new(folder)
        self._inputs, self._watched, self._source = inputs, watched, source
        self.session = Session(folder, 0)

    async def run(self) -> None:
        config, session = self._inputs.config, self.session
        generators = 0 if config.eval.command else config.eval.workers or None
        opening = open_run_cluster(
            config.cluster,
            Needs(
                {GENERATOR: generators, EPISODES: 0 if config.eval.command else config.episode_workers},
                config.rollout.tensor_parallel,
            ),
            client=None,
            folder=session.folder,
            owner=f"{session.folder.url}#eval",
            progress=session.progress,
        )
        async with opening as cluster, background() as tasks:
            pools = RolePools(cluster, self._inputs.worker_setup(session.folder))
            at_once = config.eval.max_concurrent if self._watched else 1
            pools.add(GENERATOR, at_most=at_once, policy=FailurePolicy(config.cluster.max_restarts))
            await pools.start()
            history = self._watched
            if history is None:
                history = session.open(
                    self._inputs.record(Record(command="eval", source=self._source)), cluster
                ).history
            session.opened.set()
            trackers = Trackers(config, history.folder, history.record.run_id, session.progress, own_run=True)
            session.cleanup.enter_context(trackers)
            pools.replace_lost(tasks)
            session.progress.doing = "evaluate"
            await self._follow(history, Evaluator(self._inputs, history, pools[GENERATOR], session.progress), tasks)
            await pools.flush()

    async def _follow(self, history: History, evaluator: Evaluator, tasks: asyncio.TaskGroup) -> None:
        """Evaluate each model as it appears, until the run is over and none is left."""
        evaluator.report_finished()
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
