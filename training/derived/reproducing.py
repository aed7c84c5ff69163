"""Training again from another run's log: the same loop, with plans that are copied instead of made."""

import asyncio
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
from distributed import Client

from storage import tables
from storage.comparison.arrays import weight_jobs, weights
from storage.comparison.result import merge
from storage.comparison.values import Tolerance
from storage.errors import InputError, RunError
from storage.events import Execution, Generated, Metric, Planned, Record
from storage.folder import File, Folder
from storage.groups import read_groups
from storage.history import History
from storage.plan import Plan, PlannedRow, Update
from storage.query import Query
from storage.rows import ROWS, training_sources
from storage.writer import Writer, check_new
from training import project
from training.algorithms.presets import PRESETS
from training.config.keys import Config
from training.config.loading import config_from
from training.config.overrides import keys_of
from training.driver import Driver, on_client
from training.inputs import Inputs
from training.planning.assembly import average_of, split_updates
from training.planning.planner import Workers
from training.planning.selection import Selection
from training.preflight import read_inputs
from training.session import Session
from training.workers.memory import RowsTooLongError

_FILES_A_TASK = 256
# These decided which rows there are. The rows are now given.
_FIXED = (
    "reward.",
    "filter.",
    "replay.",
    "rollout.",
    "data.",
    "teacher.",
    "train.prompts_per_step",
    "train.epochs",
    "model.image_args",
    "run.seed",
    "run.dir",
)


def prepare(
    source: str, out: str, overrides: Sequence[str], client: Client | None = None, without: str | None = None
) -> Driver:
    """The driver of a new run in `out` that takes the steps of the run `source`. Raises InputError if it cannot.

    The rows that match the query `without` are left out of its plans.
    """
    history, folder, keys = History(Folder(source)), Folder(out), keys_of(overrides)
    pins, ranks = history.record.pins, [o.execution.ranks for o in history.outcomes.values() if o.execution]
    if not pins or not ranks or not history.record.trains:
        raise InputError(f"{history.folder.url} has no step of its own training to reproduce")
    check_new(folder)
    left_out = set[str]() if without is None else _matching(history, Query(without, ROWS))
    evaluates = any(key.startswith(("eval.", "data.eval")) for key in keys)
    if fixed := sorted(key for key in keys if key.startswith(_FIXED) and key not in ("data.eval", "rollout.engine")):
        raise InputError(f"{fixed[0]} cannot change, because the rows and their order are the original's")
    stored: dict[str, Any] = history.origin.config | {
        "track": {},
        "run": history.origin.config["run"] | {"dir": folder.url},
    }
    stored["model"] = stored["model"] | {"name": pins.model}
    config = config_from(stored, [f"run.steps={history.step}", f"train.workers={max(ranks)}", *overrides])
    if config.run.steps > history.step:
        raise InputError(f"run.steps: {history.folder.url} has only {history.step} steps")
    recorded = project.recorded_code(history.origin, overrides)
    programs = project.stored_programs(config, recorded, overrides, evaluates)
    if "loss" not in _train_keys(keys, config):
        taken = (Plan.read(history.folder, history.plans[step].plan) for step in range(1, config.run.steps + 1))
        programs += [program for plan in taken for program in project.programs_of_plan(plan)]
    project.announce(history.folder.url, programs)
    inputs = read_inputs(on_client(config, client), pins, trains=False, evaluates=evaluates, recorded=recorded)
    if inputs.pins.tokenizer != pins.tokenizer:
        raise InputError(f"model.name: {inputs.pins.model} has another tokenizer than the run's rows")
    if inputs.pins.weights != pins.weights and "model.name" not in keys:
        raise InputError(f"{pins.model} no longer has the weights that the run began with: name them in model.name")
    inputs = replace(inputs, pins=inputs.pins.model_copy(update={"data": pins.data}))
    identity = Record(command="reproduce", source=history.folder.url, without=without)
    session, plans = Session(folder, config.run.steps), PlanCopier(history, inputs, keys, left_out)
    if without is not None:
        session.progress.note(f"{len(left_out):,} stored row(s) match the query, and are left out.")
    return Driver(inputs, session, plans, identity=identity, client=client)


def _matching(history: History, query: Query) -> set[str]:
    found = (source.read(history.folder, ["trajectory_id"], query) for source in training_sources(history))
    return {name for table in found for name in table["trajectory_id"].to_pylist()}


def _train_keys(keys: set[str], config: Config) -> set[str]:
    """The keys of the train section that `keys` set, themselves or through a preset."""
    own = {key.removeprefix("train.") for key in keys if key.startswith("train.")}
    return own | PRESETS[config.train.algorithm].keys() if "algorithm" in own else own


class PlanCopier:
    """The `PlanSource` of a reproduced run. Its plans are `source`'s, but for the train `keys` and `left_out`."""

    def __init__(self, source: History, inputs: Inputs, keys: set[str], left_out: set[str]) -> None:
        config, self._source, self._left_out = inputs.config, source, left_out
        self._keys = _train_keys(keys, config)
        self._selection = Selection.of(config, inputs.code)

    async def start(self, inputs: Inputs, writer: Writer, workers: Workers, tasks: asyncio.TaskGroup) -> None:
        """Copy in the rows that the plans will name."""
        self._config, self._code, self._folder = inputs.config, inputs.code, writer.folder
        cursor = self._source.plans[inputs.config.run.steps].cursor
        parts = [part for part in self._source.parts if part.step is None and min(part.positions, default=-1) < cursor]
        self._cluster, self._copied = workers.cluster, set[File]()
        for start in range(0, len(parts), _FILES_A_TASK):
            some = parts[start : start + _FILES_A_TASK]
            await self._copy([file for part in some for file in part.files()])
            writer.commit(Generated(parts=some))

    async def _copy(self, files: Sequence[File]) -> None:
        if new := [file for file in dict.fromkeys(files) if file not in self._copied]:
            await self._cluster.apply("copy", _copy, self._source.folder, self._folder, new)
            self._copied.update(new)

    def execution(self, step: int) -> Execution | None:
        changed = self._keys & {"workers", "replicas", "micro_batch_tokens"}
        return None if changed else self._source.outcomes[step].execution

    def plan_without(self, rows: RowsTooLongError) -> tuple[Planned, Plan]:
        raise RunError(f"{rows}, and without it this would not be the original's step")

    def release(self) -> None:
        pass

    async def plan(self, step: int) -> tuple[Planned, Plan]:
        source, train, original = self._source.folder, self._config.train, self._source.plans[step]
        plan, ledger = Plan.read(source, original.plan), tables.read(source, original.ledger, tables.LEDGER)
        settings = plan.settings | train.objective.model_dump(include=self._keys)
        changes: dict[str, object] = {"settings": settings}
        if self._keys & {"lr", "schedule", "warmup_steps"}:
            changes["lr"] = lr = train.lr_at(step, max(self._source.step, self._source.origin.config["run"]["steps"]))
            changes["metrics"] = [Metric(None, "lr", lr) if metric.name == "lr" else metric for metric in plan.metrics]
        if "loss" in self._keys:
            changes["code"] = project.code_for_plan(self._code, train.objective.loss)
        if self._keys & {"advantage", "teacher_weight", "average", "updates"}:
            rows = self._rejudged(plan) if self._keys & {"advantage", "teacher_weight"} else plan.rows
            changes["updates"] = split_updates(rows, self._config)
            changes["settings"] = settings | average_of(rows, self._config)
            advantages = {row.trajectory_id: row.advantage for row in rows}
            entries = [
                e | {"advantage": advantages.get(e["trajectory_id"], e["advantage"])} for e in ledger.to_pylist()
            ]
            ledger = pa.Table.from_pylist(entries, tables.LEDGER)
        plan = plan.model_copy(update=changes)
        if gone := self._left_out.intersection(row.trajectory_id for row in plan.rows):
            # The denominators stay, so every other row has the weight that it had.
            updates = [
                Update(rows=[row for row in one.rows if row.trajectory_id not in gone], denominator=one.denominator)
                for one in plan.updates
            ]
            plan = plan.model_copy(update={"updates": updates})
            entries = [
                e | {"fate": "left_out", "advantage": None} if e["trajectory_id"] in gone else e
                for e in ledger.to_pylist()
            ]
            ledger = pa.Table.from_pylist(entries, tables.LEDGER)
        file, copy = plan.write(self._folder), tables.write(self._folder, tables.new_path("ledger", step), ledger)
        kept = original.model_dump(exclude={"id", "time", "plan", "ledger"})
        await self._copy([*(file for part in original.parts for file in part.files()), *original.held_out])
        return Planned(plan=file, ledger=copy, **kept), plan

    def _rejudged(self, plan: Plan) -> list[PlannedRow]:
        wanted, advantages = {row.group_id for row in plan.rows}, dict[str, float]()
        parts = [part for part in self._source.parts if part.file in plan.files and part.step is None]
        advantages |= {row.episode_id: 1.0 for row in plan.rows if all(p.file != plan.files[row.file] for p in parts)}
        for group in read_groups(self._folder, parts, ""):
            if group.id in wanted:
                if self._selection.lacks_teacher(group):
                    raise InputError(f"{self._source.folder.url} has no teacher's logprobs for step {plan.step}")
                group.rows = [row for row in group.rows if row.trajectory_id not in self._left_out]
                advantages |= self._selection.advantages(group)
        return [row._replace(advantage=advantages.get(row.episode_id, 0.0)) for row in plan.rows]


def _copy(source: Folder, target: Folder, files: Sequence[File]) -> None:
    for file in files:
        target.copy(source, file)


def distance(original: History, again: History) -> str:
    """How far the last model of `again` is from the original's at that step."""
    step = again.step
    if step not in original.saved["model"]:
        return f"The original has no model of step {step} to compare with; `rollbook diff` compares the steps."
    ours, theirs = (
        {
            name: w
            for name, w in weights(run.folder, run.saved["model"][step]).items()
            if not name.startswith("adapter/")
        }
        for run in (again, original)
    )
    if {name: w.shape for name, w in ours.items()} != {name: w.shape for name, w in theirs.items()}:
        return _distance_once_loaded(original, again)
    jobs = weight_jobs(step, ours, theirs, Tolerance(0, 0))
    differing = [tensor for tensor in merge(t for job in jobs if callable(job) for t in job()) if tensor.first]
    return _verdict(step, {tensor.name: tensor.max_abs for tensor in differing}, len(ours))


def _distance_once_loaded(original: History, again: History) -> str:
    """The first release exported some families under the names that transformers gives their weights in memory."""
    from rollout.model.loading import load_model, without_towers

    def loaded(run: History, stack: ExitStack) -> dict[str, Any]:
        saved = run.saved["model"][again.step]
        paths = [file.path for file in saved.files if file.path.rpartition("/")[0] == saved.path]
        folder = Path(stack.enter_context(run.folder.local(paths))[0]).parent
        return without_towers(load_model(str(folder), "auto")).state_dict()

    with ExitStack() as stack, suppress(InputError):
        ours, theirs = loaded(again, stack), loaded(original, stack)
        if {name: w.shape for name, w in ours.items()} == {name: w.shape for name, w in theirs.items()}:
            gaps = {
                name: (w - theirs[name]).abs().max().item() for name, w in ours.items() if not w.equal(theirs[name])
            }
            return _verdict(again.step, gaps, len(ours))
    return "This model has other tensors than the original, so there is no distance."


def _verdict(step: int, gaps: dict[str, float], tensors: int) -> str:
    if not gaps:
        return f"The weights at step {step} are bit-equal to the original's, in all {tensors} tensors."
    worst = max(gaps, key=gaps.__getitem__)
    return f"At step {step}, {len(gaps)} of {tensors} tensors differ, by at most {gaps[worst]:.3g} ({worst})."
