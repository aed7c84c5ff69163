"""A run's two logs, folded into what they have committed."""

import copy
import json
import math
import shlex
from array import array
from collections.abc import Iterable, Iterator
from typing import Literal

from pydantic import ValidationError

from storage import completeness, events, signatures
from storage.errors import InputError
from storage.folder import File, Folder
from storage.layout import is_shared
from storage.log import Log

RECORD = "run.json"


def read_record(folder: Folder) -> events.Record | None:
    """The record of the run in `folder`, or None if there is no run."""
    try:
        data = folder.get(RECORD)
    except OSError as error:
        raise InputError(f"{folder.url} cannot be read as a run directory: {error.strerror or error}") from None
    if data is None:
        return None
    try:
        version = json.loads(data)["format"]
        if version <= events.FORMAT:
            return events.Record.model_validate_json(data)
    except (ValidationError, ValueError, KeyError, TypeError):
        raise InputError(
            f"{folder.url}/{RECORD} is damaged, or is not Rollbook's. Restore it from a copy, or start a new run with "
            "model.name set to one of the folders in models/"
        ) from None
    raise InputError(f"{folder.url} has format {version}, and this Rollbook reads up to {events.FORMAT}: upgrade it")


class Evaluations:
    """The state of each step's evaluation, folded from the evaluation log. Any number of processes may write that."""

    def __init__(self, folder: Folder) -> None:
        self._log = Log(folder, "eval")
        self.latest: dict[int, events.Evaluation] = {}
        self.done: dict[int, events.Evaluation] = {}

    def refresh(self) -> None:
        for event in self._log.read():
            assert isinstance(event, events.Evaluation)
            self.apply(event)

    def finished(self, step: int) -> bool:
        return step in self.latest and self.latest[step].state != "running"

    def commit(self, event: events.Evaluation, after: events.Evaluation | None) -> bool:
        """Commit `event` if `after` is still its step's latest. So only a job's newest claimant can give its result."""
        while True:
            self.refresh()
            if self.latest.get(event.step) != after:
                return False
            if self._log.append(event):
                self.apply(event)
                return True

    def best(self) -> int | None:
        """The step with the highest mean `reward_mean` over its data sets, or else of its first metric."""
        scores = {}
        for step, result in self.done.items():
            names = [metric.name for metric in result.metrics]
            name = "reward_mean" if "reward_mean" in names or not names else names[0]
            if values := [m.value for m in result.metrics if m.name == name and m.value == m.value]:
                scores[step] = sum(values) / len(values)
        return max(scores, key=lambda step: (scores[step], step), default=None)

    def apply(self, event: events.Evaluation) -> None:
        self.latest[event.step] = event
        if event.state == "done":
            self.done[event.step] = event


class History:
    """What a run has committed: the one value that its logs fold into.

    A reader keeps it current with `refresh`, and a driver's is kept current by its `Writer`. Everything else only
    looks at it, and keeps no copy.
    """

    def __init__(self, folder: Folder, *, check: bool = True, read: bool = True) -> None:
        """Refuses logs that the files show to be incomplete, unless a mere viewer asks for no `check`.

        Without `read` it starts empty, for a caller that applies events itself.
        """
        record = read_record(folder)
        if record is None:
            raise InputError(f"{folder.url} is not a run directory: it has no {RECORD}")
        self.folder, self.record = folder, record
        folder.run_id = record.run_id
        self._log = Log(folder, "train")

        self.step = 0
        """The last step with an outcome."""
        self.cursor = 0
        """The position in the prompt stream up to which those steps have given every group its fate."""
        self.shown = 0
        """The same, in the stream of demonstrations."""
        self.starts: list[events.Started] = []
        self.saved: dict[Literal["checkpoint", "model"], dict[int, events.Saved]] = {"checkpoint": {}, "model": {}}
        self.evaluations = Evaluations(folder)
        self.ended: events.Ended | None = None
        self.failed_since_step = False
        self.updated = record.time
        self.last_saved: dict[str, int] = {}
        """For "checkpoint" and "model", the highest step of any that was saved, even if it has been removed."""
        self.pruning: events.Saved | None = None
        """What the newest event has removed, so that its files may still be there."""
        self.replaced: dict[str, File] = {}
        """By path, the files of plans that later ones have replaced."""
        self.lost: set[str] = set()
        """Committed files that a repair has given up."""
        self._signers = {signatures.NO_DRIVER}
        self._retired: dict[str, None] = {}
        self._held_out_losses: dict[int, float] = {}

        # These grow with the steps. A writer's history has only their recent entries: see `compact`.
        self.parts: list[events.Part] = []
        self.plans: dict[int, events.Planned] = {}
        self.outcomes: dict[int, events.Trained] = {}
        self.incidents: list[events.Incident] = []
        self._compacted_through = 0
        self._compacted_paths = array("q")

        if read:
            self.refresh()
        if read and check and (fault := completeness.missing_commits(self)):
            raise InputError(f"{fault}. Nothing has been changed. {completeness.way_on(self)}")

    def refresh(self) -> None:
        """Apply what others have committed since this last looked."""
        for event in self._log.read():
            self.apply(event)
        self.evaluations.refresh()

    def append(self, event: events.Event) -> bool:
        """Commit `event` and apply it. False if another writer has committed since this last looked."""
        committed = self._log.append(event)
        if committed:
            self.apply(event)
        return committed

    def apply(self, event: events.Event) -> None:
        self.updated, self.pruning = event.time, None
        match event:
            case events.Started():
                self.starts.append(event)
                self.ended = None
                if event.repair:
                    self._signers = {signatures.NO_DRIVER}
                    self.lost.update(event.lost)
                    self.parts = [part for part in self.parts if part.file.path not in self.lost]
                self._signers.add(event.signer)
            case events.Generated():
                self.parts += event.parts
            case events.Planned():
                # It takes effect with its outcome. Until then another plan may replace it.
                if event.step in self.plans:
                    self.replaced |= {f.path: f for f in self.plans[event.step].committed() if not is_shared(f.path)}
                self.plans[event.step] = event
            case events.Trained():
                self.outcomes[event.step] = event
                self.step, self.failed_since_step = event.step, False
                if planned := self.plans.get(event.step):
                    self.cursor, self.shown = planned.cursor, planned.shown
                    self.parts += planned.parts
                    for dataset, name, value in event.metrics if planned.held_out else ():
                        if (dataset, name) == (None, "held_out_loss") and math.isfinite(value):
                            self._held_out_losses[event.step] = value
                    for prompt_id in planned.restored:
                        self._retired.pop(prompt_id, None)
                    self._retired |= dict.fromkeys(planned.retired)
            case events.Saved():
                self.saved[event.what][event.step] = event
                self.last_saved[event.what] = max(event.step, self.last_saved.get(event.what, 0))
            case events.Removed():
                self.pruning = self.saved[event.what].pop(event.step, None)
            case events.Incident():
                self.incidents.append(event)
            case events.Ended():
                self.ended = event
                self.failed_since_step |= event.status == "failed"

    def compact(self, through: int) -> None:
        """Let go of the entries of the steps up to `through`, and of the parts whose groups all have a fate.

        Only a hash of each of their paths stays, so that `uncommitted` still knows them.
        """
        paths = {file.path for file in self.files()}
        self.parts = self.waiting_parts()
        self.plans = {step: plan for step, plan in self.plans.items() if step > through}
        self.outcomes = {step: outcome for step, outcome in self.outcomes.items() if step > through}
        self.incidents = [incident for incident in self.incidents if incident.step > through]
        self._compacted_paths.extend(map(hash, paths.difference(file.path for file in self.files())))
        self._compacted_through = max(self._compacted_through, through)

    def as_of(self, step: int) -> "History":
        """A view for rolling forward to an earlier `step`, with no checkpoint or model that is later."""
        past = copy.copy(self)
        past.step, past.cursor, past.shown = (
            (step, self.plans[step].cursor, self.plans[step].shown) if step else (0, 0, 0)
        )
        past.saved = {what: {at: one for at, one in saved.items() if at <= step} for what, saved in self.saved.items()}
        return past

    @property
    def origin(self) -> events.Origin:
        """The settings and code now in force."""
        return self.starts[-1] if self.starts else self.record

    def has_used(self, section: str, key: str, item: str) -> bool:
        """Whether a driver has run with `item` in that list of its config."""
        return any(item in start.config.get(section, {}).get(key, ()) for start in self.starts)

    def resume_command(self) -> str:
        """What to type to go on with the run, on the cluster that it last ran on."""
        address = self.origin.config.get("cluster", {}).get("address")
        if address and address.startswith("tls://") and "launch" in self.folder.names():
            # That scheduler ends with its Slurm job.
            return "rollbook launch, with the same arguments"
        return shlex.join(["rollbook", "resume", self.folder.url, *[f"cluster.address={address}"] * bool(address)])

    def retired(self) -> list[str]:
        """The prompts outside the active set, longest retired first."""
        return list(self._retired)

    def best(self) -> int | None:
        """The step with the best evaluation. With none, that of the saved model with the lowest held-out loss."""
        if (step := self.evaluations.best()) is not None:
            return step
        losses = {step: loss for step, loss in self._held_out_losses.items() if step in self.saved["model"]}
        return min(losses, key=lambda step: (losses[step], -step), default=None)

    def newest(self, what: Literal["checkpoint", "model"]) -> events.Saved | None:
        return self.saved[what].get(max(self.saved[what], default=0))

    def last_execution(self) -> events.Execution | None:
        """How the newest step was trained, if there is one."""
        return self.outcomes[self.step].execution if self.step else None

    def waiting_parts(self) -> list[events.Part]:
        """The parts with a group that is stored and has no fate yet."""
        return [part for part in self.parts if any(position >= self.cursor for position in part.positions)]

    def steps_after(self, step: int) -> list[tuple[events.Planned, events.Trained]]:
        """The plan and outcome of each step after `step`. Compacted ones are read from the log again."""
        source = self if step >= self._compacted_through else History(self.folder, check=False)
        return [(source.plans[n], source.outcomes[n]) for n in range(step + 1, self.step + 1)]

    def files(self) -> Iterator[File]:
        """Every committed file that has not been removed or given up, other than those of compacted entries."""
        yield from (file for part in self.parts for file in part.files() if file.path not in self.lost)
        entries: list[events.Entry] = [*self.plans.values(), *self.outcomes.values(), *self.evaluations.done.values()]
        entries += [saved for by_step in self.saved.values() for saved in by_step.values()]
        for entry in entries:
            yield from (file for file in entry.committed() if file.path not in self.lost)

    def has_signed(self, path: str) -> bool:
        """Whether one of this log's drivers or evaluators made that name. A copy of the run goes on under others."""
        return signatures.signer_of(path, self.record.run_id) in self._signers

    def uncommitted(self, paths: Iterable[str]) -> list[str]:
        """Those of `paths` that are no part of the run. Two equal hashes could only spare a stray file."""
        committed = {*self._compacted_paths, *(hash(file.path) for file in self.files())}
        return [path for path in paths if hash(path) not in committed]
