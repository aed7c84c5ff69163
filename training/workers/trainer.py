"""The driver's side of the trainer: it forms the ranks, and after any failure forms them again from the log."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar
from urllib.parse import urlsplit

from dataflow.errors import WorkerError, WorkerLostError
from dataflow.group import Each, WorkerGroup
from dataflow.placement import TRAINER, Worker, trainer_order
from storage.events import Execution, Planned, Saved
from storage.folder import File, Folder, unique
from storage.history import History
from storage.layout import tensors_are_zipped
from storage.plan import Plan
from training.algorithms.presets import Objective
from training.inputs import Inputs
from training.trainer.messages import PolicySetup, Result, default_micro_batch_tokens
from training.workers.cluster import RunCluster
from training.workers.failures import FailurePolicy, out_of_memory
from training.workers.memory import MemoryLimits, does_not_fit, row_to_try, trained_lengths
from training.workers.replicas import Replicas, by_machine

T = TypeVar("T")
Kind = Literal["checkpoint", "model"]


class _Taking(NamedTuple):
    """A step that the ranks are at work on, and the limits that fall if it does not fit."""

    planned: Planned
    execution: Execution
    memory: MemoryLimits


class _Past(NamedTuple):
    history: History
    drop: Callable[[Saved], object]


class Trainer:
    """The trainer's ranks as one object. It owns their worker group, and keeps it at the log's last step."""

    def __init__(
        self, cluster: RunCluster, policy: FailurePolicy, cls: type | None, inputs: Inputs, last: Execution | None
    ) -> None:
        """`last` is how the run's newest step was taken, if it has one."""
        self._cluster, self._policy, self._cls, self._config = cluster, policy, cls or _rank, inputs.config
        config = inputs.config
        self._setup = PolicySetup(
            model=inputs.pins.model,
            revision=inputs.pins.revision,
            dtype=config.model.dtype,
            lora_rank=config.model.lora_rank,
            seed=config.run.seed,
            activation_checkpointing=config.train.activation_checkpointing,
            # Compiled layers would not call the hooks that dump their tensors.
            compile=config.train.compile and not config.track.tensors.modules,
            cpu_offload=config.train.cpu_offload,
            chat_template=inputs.chat_template,
            vision=config.model.vision,
            image_args=config.model.image_args,
        )
        self._packing: Literal["trees", "rows"] = "trees"
        self._workers = by_machine(cluster.layout.roles[TRAINER])
        self._wanted = len(self._workers)
        self._replicas = Replicas(inputs, self._workers, last)
        self._untried = row_to_try(inputs, self._micro_batch_tokens(0), on_gpu=bool(self._workers[0].gpus))
        self._asleep = False
        self._fewest: int | None = None
        self._memory = MemoryLimits()
        self._past_memory = MemoryLimits()
        """For steps that are rolled forward, whose rounding a ceiling would change. Lowered only if they do not fit."""
        self._doing: Literal["loading", "other"] | _Taking = "other"
        self._has_loaded = False
        self.load_seconds = 0.0
        """How long the ranks last took to load the starting model."""
        self._group: WorkerGroup | None = None
        self._past: _Past | None = None
        self._current = False
        """Whether the group has reached the log's last step."""

    async def start(self) -> None:
        """Load the starting model, and try the longest row on it. This needs no run directory."""
        while self._untried:
            await self.with_recovery(self._try_longest_row)
        await self.with_recovery(lambda group: asyncio.sleep(0))

    async def catch_up(self, history: History, drop: Callable[[Saved], object]) -> None:
        """Reach the last step that `history` has an outcome for. `drop` takes a damaged checkpoint out of that."""
        self._past, self._current = _Past(history, drop), False
        await self.start()

    async def go_back(self) -> None:
        """Forget whatever the ranks have done since the log's last outcome."""
        if self._group:
            await self._cluster.close(self._group)
        self._group = None

    def is_laid_out_as(self, execution: Execution) -> bool:
        return (self._wanted, self._replicas.wanted) == (execution.ranks, execution.replicas)

    async def lay_out_as(self, execution: Execution) -> None:
        """Go on with as many of the workers that were laid out, in as many replicas."""
        await self.go_back()
        self._workers = by_machine(self._cluster.layout.roles[TRAINER][: execution.ranks])
        self._wanted, self._replicas.wanted = execution.ranks, execution.replicas

    @property
    def workers(self) -> list[Worker]:
        return list(self._workers)

    @property
    def ranks_that_move_together(self) -> int:
        """Replicas are all of one size."""
        replicas = self._replicas.among(len(self._workers))
        return len(self._workers) // replicas if replicas > 1 or self._replicas.have_moved else 1

    async def fewest_ranks(self) -> int:
        """That have the memory to train the longest row."""
        if self._fewest is None:
            memory = await self.with_recovery(lambda group: self._cluster.call(group, group.memory()))
            self._fewest = self._replicas.fewest_ranks(len(self._workers), min(memory))
        return self._fewest

    async def move_to(self, workers: Sequence[Worker]) -> None:
        """Go on with other workers, from the newest checkpoint."""
        await self.go_back()
        if (unit := self.ranks_that_move_together) > 1 or self._replicas.wanted != 1:
            self._replicas.wanted, self._replicas.have_moved = max(1, len(workers) // unit), True
        self._workers, self._wanted = by_machine(workers), len(workers)
        self._cluster.assigned[TRAINER] = set(workers)

    async def train(
        self, planned: Planned, longest_prompt: int, required: Execution | None
    ) -> tuple[Result, Execution]:
        """Take a committed step, executed as `required` or else as the config says. Also returns how it was.

        Raises RowsTooLongError if no size of micro-batch lets it fit in memory.
        """

        async def work(group: WorkerGroup) -> tuple[Result, Execution]:
            threads = self._cluster.layout.threads(TRAINER, group.workers[0])
            own = Execution(
                ranks=len(group),
                threads=threads,
                micro_batch_tokens=self._micro_batch_tokens(longest_prompt),
                packing=self._packing,
                balanced=True,
            )
            execution = self._possible(required or own, self._memory)
            self._doing = _Taking(planned, execution, self._memory)
            is_long = tensors_are_zipped(self._config.run.steps, self._past and self._past.history.record.format)
            call = group.train(self._cluster.folder, planned.plan, execution, self._config.track.tensors, is_long)
            result = (await self._cluster.call(group, call))[0]
            self._memory.fitted()
            return result, execution

        return await self.with_recovery(work)

    async def share_out(
        self, work_on: Callable[[Sequence[Any]], Callable[[], T]], items: Sequence[Any], fewest: int
    ) -> list[T]:
        """Cut `items` into shares of at least `fewest`, and have a rank do the work on each. It needs no device."""

        async def work(group: WorkerGroup) -> list[T]:
            count = max(1, min(len(group), len(items) // fewest))
            shares = [work_on(items[len(items) * n // count : len(items) * (n + 1) // count]) for n in range(count)]
            call = group.prepare(Each([*shares, *[None] * (len(group) - count)]))
            return (await self._cluster.call(group, call))[:count]

        return await self.with_recovery(work, wake=False)

    async def sleep(self) -> None:
        """Give the GPUs that the ranks share with generators over to them, until the next call that needs them."""

        async def work(group: WorkerGroup) -> None:
            await self._cluster.call(group, group.sleep())
            self._asleep = True

        if self._shares_gpus() and not self._asleep:
            await self.with_recovery(work)

    async def save(self, what: Kind, step: int) -> Saved:
        """Write the present state, durably. It is not yet committed."""

        async def work(group: WorkerGroup) -> Saved:
            return await self._seal(group, what, step, await self._write(group, what, step))

        return await self.with_recovery(work)

    async def begin_save(self, what: Kind, step: int) -> Callable[[], Awaitable[Saved | None]]:
        """Write the present state, and return what makes it durable while training goes on. A lost rank loses it."""

        async def work(group: WorkerGroup) -> tuple[WorkerGroup, str]:
            return group, await self._write(group, what, step)

        group, path = await self.with_recovery(work)

        async def finish() -> Saved | None:
            try:
                return await self._seal(group, what, step, path)
            except WorkerError as error:
                if "OSError" in error.kinds:
                    self._cluster.report_failure(error, self._policy)
                return None

        return finish

    def record_incident(self, message: str, recovered_in: float | None = None) -> None:
        self._cluster.record_incident(TRAINER, None, message, recovered_in)

    def _micro_batch_tokens(self, longest_prompt: int) -> int:
        given, on_gpu = self._config.train.micro_batch_tokens, bool(self._workers[0].gpus)
        return given or default_micro_batch_tokens(on_gpu, longest_prompt)

    def _shares_gpus(self) -> bool:
        return self._cluster.layout.shared and bool(self._workers[0].gpus)

    async def _try_longest_row(self, group: WorkerGroup) -> None:
        """A failure is only a warning: the run's answers may never be so long, and those that are will be left out."""
        cluster, length, self._untried = self._cluster, self._untried, 0
        cluster.progress.doing = f"trying a row of {length:,} tokens"
        try:
            await cluster.call(group, group.try_row(length, self._config.train.kl > 0))
        except WorkerError as raised:
            error = await self._blame(raised)
            if not (out_of_memory(error) or (isinstance(error, WorkerLostError) and not self._workers[0].gpus)):
                raise
            if self._replicas.give_up():
                self._untried = length
            else:
                cluster.progress.warn(does_not_fit(length))
            await cluster.discard(group, error)
            self._group, self._workers = None, await self._replacements()

    async def _write(self, group: WorkerGroup, what: str, step: int) -> str:
        path = self._cluster.folder.sign(f"{what}s/step-{step:06}-{unique()}")
        await self._cluster.call(group, group.save(self._cluster.folder, what, path))
        return path

    async def _seal(self, group: WorkerGroup, what: Kind, step: int, path: str) -> Saved:
        files: list[list[File]] = await self._cluster.call(group, group.seal(self._cluster.folder, path))
        return Saved(what=what, step=step, path=path, files=[file for own in files for file in own])

    def _possible(self, execution: Execution, memory: MemoryLimits) -> Execution:
        tokens = memory.allow(execution.micro_batch_tokens)
        packing = execution.packing and ("rows" if self._packing == "rows" else execution.packing)
        possible = {"ranks": len(self._workers), "replicas": self._replicas.among(len(self._workers))}
        return execution.model_copy(update=possible | {"micro_batch_tokens": tokens, "packing": packing})

    async def with_recovery(self, work: Callable[[WorkerGroup], Awaitable[T]], wake: bool = True) -> T:
        """Do `work` on ranks that are current. After each failure that the policy allows, form them and try again."""
        failed_at, losses = None, 0
        while True:
            try:
                if self._past and not (self._group and self._current):
                    await self._roll_forward(*self._past)
                    self._current = True
                group, self._doing = self._group or await self._form(), "other"
                if failed_at is not None:
                    message = f"formed again with {len(group)} rank(s)"
                    self.record_incident(message, recovered_in=time.monotonic() - failed_at)
                    failed_at = None
                if self._asleep and wake:
                    await self._cluster.call(group, group.wake())
                    self._asleep = False
                return await work(group)
            except WorkerError as raised:
                failed_at, error = failed_at or time.monotonic(), await self._blame(raised)
            doing, worker = self._doing, self._workers[error.rank]
            if not (doing == "loading" and self._has_loaded and self._cluster.blame_load(worker, error)):
                self._cluster.report_failure(error, self._policy, needed=self._cluster.progress.step + 1)
            if self._group:
                await self._cluster.discard(self._group, error)
            self._group, self._workers = None, await self._replacements()
            # On a CPU, running out of memory looks like a rank that dies again and again at one step.
            died = isinstance(error, WorkerLostError) and self._current and not worker.gpus
            losses += died
            if isinstance(doing, _Taking) and (out_of_memory(error) or (died and losses > 2)):
                self._ask_for_less(doing)

    def _ask_for_less(self, step: _Taking) -> None:
        if self._replicas.give_up():
            self.record_incident("sharding over all the ranks")
            return
        folder = self._past.history.folder if self._past else self._cluster.folder
        plan = Plan.read(folder, step.planned.plan)
        needs_advantage = Objective(**plan.settings).needs_advantage
        rows = [(plan.files[row.file], row.row) for row in plan.rows if row.advantage or not needs_advantage]
        lengths = trained_lengths(folder, rows)
        if tokens := step.memory.shrink(step.execution.micro_batch_tokens, lengths):
            self.record_incident(f"trying micro-batches of {tokens} tokens")
        elif step.memory is self._memory:
            step.memory.blame_longest(lengths)

    async def _blame(self, error: WorkerError) -> WorkerError:
        """When a rank dies, the first to say so is often a peer with a broken connection."""
        if len(self._workers) > 1 and not isinstance(error, WorkerLostError):
            await asyncio.sleep(0.2)
            await asyncio.wrap_future(self._cluster.dask.workers())
            for rank, worker in enumerate(self._workers):
                if not self._cluster.dask.alive(worker):
                    return WorkerLostError(TRAINER, rank, str(worker), "its worker has died")
        return error

    async def _replacements(self) -> list[Worker]:
        """The workers to form on next: as many as are wanted, or fewer if no more come in time."""
        cluster, patience = self._cluster, self._cluster.config.timeout
        deadline = time.monotonic() + patience
        while True:
            free = await cluster.free_workers(TRAINER)
            alive = [worker for worker in self._workers if cluster.may_use(worker)]
            free = [worker for worker in free if not any(map(worker.shares_gpu, alive))]
            workers = (alive + trainer_order(free, self._wanted))[: self._wanted]
            if len(workers) == self._wanted or (workers and time.monotonic() > deadline):
                cluster.assigned[TRAINER] = set(workers)
                return by_machine(workers)
            if time.monotonic() > deadline:
                why = f"no trainer rank is left, and none came within {patience:g} s{cluster.refusals()}"
                raise self._policy.give_up(why)
            await asyncio.sleep(0.1)

    async def _form(self) -> WorkerGroup:
        cluster, workers = self._cluster, self._workers
        self._current, self._asleep, self._doing = False, False, "loading"
        self._group = group = cluster.start_group(
            workers,
            TRAINER,
            self._cls,
            setup=self._setup,
            rank=Each(range(len(workers))),
            ranks=len(workers),
            ip=Each(_addresses(workers)),
            gpus=Each([worker.gpus for worker in workers]),
            threads=cluster.layout.threads(TRAINER, workers[0]),
            timeout=cluster.config.call_timeout,
        )
        ip, port = await cluster.call(group, group[0].listen())
        if self._replicas.wanted is None:
            self._replicas.choose(workers, min(await cluster.call(group, group.memory())))
        replicas, started = self._replicas.among(len(workers)), time.monotonic()
        plain = (await cluster.call(group, group.join(ip, port, self._config.track.tensors.modules, replicas)))[0]
        if replicas > 1 and not self._has_loaded:
            cluster.progress.note(f"The trainer has {replicas} replicas, of {len(workers) // replicas} rank(s) each.")
        self._has_loaded, self._doing, self._packing = True, "other", "rows" if plain else "trees"
        self.load_seconds = time.monotonic() - started
        if plain and not self._past:
            cluster.progress.note(f"This model is trained on plain rows, not prefix trees: {plain}.")
        return group

    async def _roll_forward(self, history: History, drop: Callable[[Saved], object]) -> None:
        """From the newest checkpoint that is whole, or else from the starting model."""
        cluster = self._cluster
        while (checkpoint := history.newest("checkpoint")) and not await self._restore(history.folder, checkpoint):
            drop(checkpoint)
        group = self._group or await self._form()
        for planned, outcome in history.steps_after(checkpoint.step if checkpoint else 0):
            cluster.progress.doing = f"rolling forward through step {outcome.step}"
            if any(outcome.applied) and outcome.execution:
                execution = self._possible(outcome.execution, self._past_memory)
                self._doing = _Taking(planned, execution, self._past_memory)
                await cluster.call(group, group.roll_forward(history.folder, planned.plan, execution, outcome.applied))

    async def _restore(self, folder: Folder, checkpoint: Saved) -> bool:
        """Load `checkpoint`, and say whether it was whole."""
        group, self._doing = self._group or await self._form(), "other"
        try:
            await self._cluster.call(group, group.restore(folder, checkpoint))
        except WorkerError as error:
            if "DamageError" not in error.kinds:
                raise
            self.record_incident(f"{error.cause}. Going back to the checkpoint before it.")
            # Other ranks may have loaded their part of it.
            await self._cluster.close(group)
            self._group = None
        return self._group is not None


def _rank(*args: Any, **kwargs: Any) -> Any:
    """Imported on the worker, so that the driver does not load FSDP."""
    from training.trainer.rank import Rank

    return Rank(*args, **kwargs)


def _addresses(workers: Sequence[Worker]) -> list[str]:
    """Ranks on one machine meet on loopback. Otherwise each uses the address by which Dask knows it."""
    if len({worker.host for worker in workers}) == 1:
        return ["127.0.0.1"] * len(workers)
    return [urlsplit(worker.address).hostname or "" for worker in workers]
