"""A training run, put together: checks first, then the cluster and the models, and only then the run directory."""

import asyncio
import gc
from collections.abc import Iterator
from dataclasses import dataclass

from distributed import Client

from dataflow.placement import EVALUATOR, GENERATOR
from rollout.worker import RolloutWorker
from storage.dumps import recorder
from storage.events import Record
from storage.folder import Folder
from storage.history import History, read_record
from storage.writer import check_target, new_directory
from training.checkpoints import Checkpointer
from training.config.keys import Config
from training.evaluation.evaluator import Evaluator, pending
from training.inputs import Inputs
from training.loop import Loop, Plans
from training.monitoring import trackers
from training.planning.planner import Planner
from training.preflight import check_resume, read_inputs
from training.session import Session, background
from training.workers.cluster import FailurePolicy, RunCluster, open_run_cluster
from training.workers.generators import Generators
from training.workers.trainer import Trainer


@dataclass(frozen=True)
class Workers:
    """The classes that run on the workers. Timing and fault scripts put their own here."""

    generator: type = RolloutWorker
    rank: type | None = None


def prepare(config: Config, client: Client | None = None, workers: Workers | None = None) -> "Driver":
    """Raises InputError for whatever is wrong with `config`, and has then changed nothing."""
    folder = Folder(config.run.dir or new_directory("run"))
    before = check_target(folder)
    inputs = read_inputs(on_client(config, client), before.pins if before else None, draws=config.fresh_per_step > 0)
    if before:
        check_resume(inputs, before, folder.url)
    history = History(folder) if before else None
    driver = Driver(inputs, folder, before or Record(), Planner(inputs, folder, history), client, workers)
    if history:
        driver.session.progress.step = history.step
        finished = history.ended is not None and history.ended.status == "finished"
        driver.done = finished and history.step >= config.run.steps and not (driver.evaluates and pending(history))
    return driver


def on_client(config: Config, client: Client | None) -> Config:
    return config.replace("cluster", address=client.scheduler and client.scheduler.address) if client else config


class Driver:
    def __init__(
        self,
        inputs: Inputs,
        folder: Folder,
        identity: Record,
        plans: Plans,
        client: Client | None = None,
        workers: Workers | None = None,
    ) -> None:
        self._inputs, self._identity, self._plans = inputs, identity, plans
        self._client, self._workers = client, workers or Workers()
        self.evaluates, self.done = inputs.evaluates and not inputs.config.eval.external, False
        self.session = Session(folder, inputs.config.run.steps)

    async def run(self) -> None:
        config, session = self._inputs.config, self.session
        if self.done:
            session.progress.note(f"This run has finished {session.progress.step} steps. Raise run.steps to extend it.")
            session.opened.set()
            return
        where = (session.folder, session.folder.url, session.progress)
        needs = config.needs(bool(self._inputs.prompts), self.evaluates)
        async with open_run_cluster(config.cluster, self._client, needs, *where) as site, background() as tasks:
            await self._train(site, tasks)

    async def _train(self, site: RunCluster, tasks: asyncio.TaskGroup) -> None:
        inputs, session, progress = self._inputs, self.session, site.progress
        staleness = inputs.config.rollout.max_staleness
        config = inputs.config.replace(
            "rollout", max_staleness=int(site.layout.overlap) if staleness is None else staleness
        )
        inputs.config = config = config.replace("run", dir=config.run.dir or session.folder.url)
        budget, setup, cls = FailurePolicy(site), inputs.worker_setup(session.folder), self._workers.generator
        trainer = Trainer(site, budget, self._workers.rank, inputs)
        generators = None
        if workers := site.layout.roles[GENERATOR]:
            grows = config.rollout.workers is None and bool(inputs.prompts)
            generators = Generators(site, budget, GENERATOR, workers, cls, setup, grows)
        spare, count = site.layout.roles[EVALUATOR], min(config.eval.max_concurrent, len(site.layout.roles[EVALUATOR]))
        # Each has a budget of its own, so that a failing evaluator cannot end the training.
        lanes = [
            Generators(site, FailurePolicy(site), EVALUATOR, spare[n::count], cls, setup, False) for n in range(count)
        ]
        pools = [generators, *lanes] if generators else lanes

        # A new run's directory is made once its models have loaded. An older driver is fenced before they do.
        opened = session.open(inputs.record(self._identity), site) if read_record(session.folder) else None
        progress.doing = "loading the model"
        if generators and site.layout.shared:
            # vLLM wants its whole share of a GPU free when it starts.
            await generators.start()
            await generators.sleep()
        await asyncio.gather(trainer.start(), *(pool.start() for pool in pools))
        writer, history = opened or session.open(inputs.record(self._identity), site)
        session.afterwards.enter_context(trackers.Trackers(config, writer.folder, writer.record.run_id, progress))
        # A full collection would stop the scheduler and the loop to look at everything that has been imported.
        gc.freeze()
        session.afterwards.callback(gc.unfreeze)
        recorder.configure(setup.dumps, "driver", verbose=setup.verbose_dumps)
        for note in _notes(config, history):
            progress.note(note)
        for pool in pools:
            tasks.create_task(pool.recruit(tasks))
        await self._plans.begin(site, writer, history, generators, tasks)
        aside: list[Generators | None] = [None] * config.eval.max_concurrent if config.eval.command else [*lanes]
        evaluator = None
        if self.evaluates:
            evaluator = Evaluator(inputs, writer.folder, writer.record.run_id, aside or [generators], progress)
        keeper = Checkpointer(config, inputs.evaluates or config.eval.external, trainer, writer, history, tasks)
        helpers = (generators, bool(inputs.prompts), evaluator, bool(aside))
        await Loop(config, writer, self._plans, trainer, keeper, progress, tasks, *helpers).run(history)
        for pool in pools:
            await pool.flush()


def _notes(config: Config, history: History) -> Iterator[str]:
    if config.rollout.top_p < 1 and config.fresh_per_step:
        yield (
            "With rollout.top_p below 1, stored logprobs are those of the nucleus and the trainer's are of the whole "
            "vocabulary. So logprob_gap is above 0 even on the same weights, and the importance weight corrects for it."
        )
    if len(history.starts) > 1:
        old, new = history.starts[-2], history.starts[-1]
        yield f"Resuming after step {history.step}."
        for section, values in new.config.items():
            for key, value in values.items():
                was = old.config.get(section, {}).get(key, value)
                if was != value and section != "cluster" and key != "dir":
                    yield f"{section}.{key} was {was!r:.60} and is now {value!r:.60}."
        yield from (f"{path} has changed." for path, text in new.code.items() if old.code.get(path, text) != text)
