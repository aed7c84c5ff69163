"""A training run, put together: checks first, then the cluster and the models, and only then the run directory."""

import asyncio
import gc
from collections.abc import Iterator, Mapping
from dataclasses import replace

from distributed import Client

from dataflow.placement import EVALUATOR, GENERATOR, TEACHER, TRAINER, Layout
from storage.dumps import recorder
from storage.events import Record
from storage.folder import Folder
from storage.history import History
from storage.writer import Writer, check_target, new_directory
from training import rebalancing
from training.checkpoints import Checkpointer
from training.config.keys import Config
from training.evaluation.evaluator import Evaluator, pending
from training.inputs import Inputs
from training.loop import Loop
from training.monitoring.trackers import Trackers
from training.planning.imitation import with_steps
from training.planning.planner import Planner, PlanSource, Workers
from training.preflight import read_inputs, with_teacher
from training.resuming import changes, check_resume
from training.session import Session, background
from training.workers.cluster import RunCluster, open_run_cluster
from training.workers.failures import FailurePolicy
from training.workers.roles import RolePools
from training.workers.teacher import Teacher
from training.workers.trainer import Trainer
from training.workers.weight_sync import WeightSync


def prepare(
    config: Config,
    client: Client | None = None,
    classes: Mapping[str, type] | None = None,
    history: History | None = None,
    weights: bool = True,
) -> "Driver":
    """Raises InputError for whatever is wrong with `config`, and has then changed nothing.

    A caller that has read the run's `history` hands it over. Timing and fault scripts give, by role, `classes` of
    their own to run on the workers. Without `weights`, the driver is only for looking at its inputs.
    """
    folder = Folder(config.run.dir or new_directory("run"))
    before = check_target(folder)
    history = (history or History(folder)) if before else None
    inputs = read_for_training(on_client(config, client), history, weights)
    if history:
        check_resume(inputs, history)
    session, planner = Session(folder, inputs.config.run.steps, history), Planner(inputs, folder, history)
    return Driver(inputs, session, planner, identity=before or Record(), client=client, classes=classes)


def read_for_training(config: Config, history: History | None, weights: bool = True) -> Inputs:
    """The inputs of a run that goes on from `history`, or of a new one."""
    if history and history.record.format == 1 and config.data.image_column is None:
        # Such a column was only data to the release that began the run.
        config = config.replace("data", image_column="")
    inputs = read_inputs(config, history.record.pins if history else None, weights=weights)
    return with_teacher(replace(inputs, config=with_steps(config, inputs.demonstrations, history)), history, weights)


def on_client(config: Config, client: Client | None) -> Config:
    """`config`, with the address of the user's own Dask client if there is one."""
    return config.replace("cluster", address=client.scheduler and client.scheduler.address) if client else config


class Driver:
    """Owns a run's inputs, and with them its one config. It builds every other part from them, and runs the loop."""

    def __init__(
        self,
        inputs: Inputs,
        session: Session,
        plans: PlanSource,
        *,
        identity: Record,
        client: Client | None = None,
        classes: Mapping[str, type] | None = None,
    ) -> None:
        self.inputs, self.session = inputs, session
        self._plans, self._identity, self._client, self._classes = plans, identity, client, classes or {}
        self._samples = inputs.prompts is not None
        self._evaluates = inputs.evaluates and not inputs.config.eval.external

    async def run(self) -> None:
        session = self.session
        if session.history and self._is_finished(session.history):
            self._say_it_is_finished(session.history)
            session.opened.set()
            return
        opening = open_run_cluster(
            self.inputs.config.cluster,
            rebalancing.as_last_split(self.inputs.config, session.history).needs(self._samples, self._evaluates),
            client=self._client,
            folder=session.folder,
            owner=session.folder.url,
            progress=session.progress,
        )
        async with opening as cluster, background() as tasks:
            # Nothing has kept the config so far, so every part that is built from here on has this one.
            self.inputs = replace(self.inputs, config=_resolved(self.inputs.config, session.folder, cluster.layout))
            trainer, pools = self._make_workers(cluster)
            writer = await self._load_models_and_open(cluster, trainer, pools)
            self._start_monitoring(writer)
            await self._say_what_the_cache_holds(pools)
            pools.replace_lost(tasks)
            loop = await self._make_loop(writer, cluster, trainer, pools, tasks)
            await loop.run()
            await pools.flush()

    def _is_finished(self, history: History) -> bool:
        if not (history.ended and history.ended.status == "finished"):
            return False
        return history.step >= self.inputs.config.run.steps and not (self._evaluates and pending(history))

    def _say_it_is_finished(self, history: History) -> None:
        progress, config, old = self.session.progress, self.inputs.config, history.origin
        length = "train.epochs" if config.fine_tunes and config.train.epochs else "run.steps"
        progress.note(f"This run has finished {history.step} steps. Raise {length} to extend it.")
        if config.rollout.max_staleness is None:
            config = config.replace("rollout", max_staleness=old.config["rollout"]["max_staleness"])
        for change in changes(old, replace(self.inputs, config=config).record(self._identity), history):
            progress.warn(f"{change} This change was not used, because no step is left to train.")

    def _make_workers(self, cluster: RunCluster) -> tuple[Trainer, RolePools]:
        config = self.inputs.config
        policy = FailurePolicy(config.cluster.max_restarts)
        pools = RolePools(cluster, self.inputs.worker_setup(self.session.folder), self._classes)
        pools.add(GENERATOR, policy=policy, grows=self._samples and config.rollout.workers is None)
        if teacher := self.inputs.teacher:
            pools.add_teacher(teacher, config.teacher.tensor_parallel or config.rollout.tensor_parallel, policy)
        # These count their own failures, so that a failing evaluator cannot end the training.
        pools.add(EVALUATOR, at_most=config.eval.max_concurrent)
        history = self.session.history
        last = history.last_execution() if history else None
        return Trainer(cluster, policy, self._classes.get(TRAINER), self.inputs, last), pools

    async def _load_models_and_open(self, cluster: RunCluster, trainer: Trainer, pools: RolePools) -> Writer:
        """A new run's directory is made once its models have loaded. An older driver is fenced before they do."""
        session, record = self.session, self.inputs.record(self._identity)
        writer = session.open(record, cluster) if session.history else None
        session.progress.doing = "loading the model"
        await pools.start_before_trainer()
        await asyncio.gather(trainer.start(), pools.start())
        # A full collection would stop the scheduler and the loop to look at everything that has been imported.
        gc.freeze()
        session.cleanup.callback(gc.unfreeze)
        return writer or session.open(record, cluster)

    def _start_monitoring(self, writer: Writer) -> None:
        config, session = self.inputs.config, self.session
        session.cleanup.enter_context(Trackers(config, writer.folder, writer.record.run_id, session.progress))
        setup = self.inputs.worker_setup(writer.folder)
        recorder.configure(setup.dumps, "driver", verbose=setup.verbose_dumps)
        for note in (*_notes(config, writer.history), *self.inputs.notes()):
            session.progress.note(note)

    async def _say_what_the_cache_holds(self, pools: RolePools) -> None:
        length = self.inputs.longest_row
        for pool in [] if self.inputs.config.fine_tunes else pools[GENERATOR]:
            if (count := await pool.capacity(length)) is not None:
                sequences = f"{count:,} sequence{'s' * (count != 1)} of {length:,} tokens, the longest allowed"
                advice = "" if count else " Raise rollout.memory_share, or lower rollout.max_new_tokens."
                self.session.progress.note(f"A generator's cache holds {sequences}.{advice}")

    async def _make_loop(
        self, writer: Writer, cluster: RunCluster, trainer: Trainer, pools: RolePools, tasks: asyncio.TaskGroup
    ) -> Loop:
        inputs, progress = self.inputs, self.session.progress
        # An offline run has generators only to evaluate, if at all.
        generators = pools[GENERATOR][0] if self._samples else None
        teacher = Teacher(pools[TEACHER][0], generators) if generators and pools[TEACHER] else None
        await self._plans.start(inputs, writer, Workers(cluster, trainer, generators, teacher), tasks)
        evaluating = pools[EVALUATOR] or pools[GENERATOR]
        weight_sync = WeightSync(inputs, cluster, trainer, generators, tasks) if generators else None
        checkpointer, rebalancer = Checkpointer(inputs, trainer, writer, tasks), None
        if inputs.config.cluster.rebalance and weight_sync:
            if why := rebalancing.why_not(inputs.config, cluster):
                progress.note(f"cluster.rebalance moves nothing here, because {why}.")
            else:
                rebalancer = rebalancing.Rebalancer(inputs.config, cluster, trainer, weight_sync, checkpointer, tasks)
        return Loop(
            steps=inputs.config.run.steps,
            asynchronous=bool(inputs.config.rollout.max_staleness),
            writer=writer,
            plans=self._plans,
            trainer=trainer,
            pools=pools,
            weight_sync=weight_sync,
            checkpointer=checkpointer,
            rebalancer=rebalancer,
            evaluator=Evaluator(inputs, writer.history, evaluating, progress) if self._evaluates else None,
            progress=progress,
            tasks=tasks,
        )


def _resolved(config: Config, folder: Folder, layout: Layout) -> Config:
    """`config` with the defaults that depend on where the run turned out to be."""
    if config.rollout.max_staleness is None:
        config = config.replace("rollout", max_staleness=int(layout.overlap))
    return config.replace("run", dir=config.run.dir or folder.url)


def _notes(config: Config, history: History) -> Iterator[str]:
    if config.rollout.top_p < 1 and config.fresh_per_step:
        yield (
            "With rollout.top_p below 1, stored logprobs are those of the nucleus and the trainer's are of the whole "
            "vocabulary. So logprob_gap is above 0 even on the same weights, and the importance weight corrects for it."
        )
    if len(history.starts) > 1:
        yield f"Resuming after step {history.step}."
        yield from changes(history.starts[-2], history.starts[-1], history)
