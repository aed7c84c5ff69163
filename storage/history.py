"""A run's two logs, folded into what they have committed."""

import json
from collections.abc import Iterator
from typing import Literal

from pydantic import ValidationError

from storage import events
from storage.errors import InputError
from storage.folder import File, Folder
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
        raise InputError(f"{folder.url}/{RECORD} is damaged, or is not Rollbook's") from None
    raise InputError(f"{folder.url} has format {version}, and this Rollbook reads up to {events.FORMAT}: upgrade it")


class Evaluations:
    """The evaluation log, which any number of processes may write."""

    def __init__(self, folder: Folder) -> None:
        self._log = Log(folder, "eval")
        self.latest: dict[int, events.Evaluation] = {}
        self.done: dict[int, events.Evaluation] = {}

    def refresh(self) -> None:
        for event in self._log.read():
            assert isinstance(event, events.Evaluation)
            self._apply(event)

    def finished(self, step: int) -> bool:
        return step in self.latest and self.latest[step].state != "running"

    def commit(self, event: events.Evaluation, after: events.Evaluation | None) -> bool:
        """Commit `event` if `after` is still its step's latest. So only a job's newest claimant can give its result."""
        while True:
            self.refresh()
            if self.latest.get(event.step) != after:
                return False
            if self._log.append(event):
                self._apply(event)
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

    def _apply(self, event: events.Evaluation) -> None:
        self.latest[event.step] = event
        if event.state == "done":
            self.done[event.step] = event


class History:
    def __init__(self, folder: Folder) -> None:
        record = read_record(folder)
        if record is None:
            raise InputError(f"{folder.url} is not a run directory: it has no {RECORD}")
        self.folder, self.record = folder, record
        self.log = Log(folder, "train")
        self.starts: list[events.Started] = []
        self.parts: list[events.Part] = []
        self.plans: dict[int, events.Planned] = {}
        self.outcomes: dict[int, events.Trained] = {}
        self.saved: dict[Literal["checkpoint", "model"], dict[int, events.Saved]] = {"checkpoint": {}, "model": {}}
        self.incidents: list[events.Incident] = []
        self.ended: events.Ended | None = None
        self.failed_since_plan = False
        self.updated = record.time
        self.evaluations = Evaluations(folder)
        self.refresh()

    def refresh(self) -> None:
        for event in self.log.read():
            self.apply(event)
        self.evaluations.refresh()

    def apply(self, event: events.Event) -> None:
        self.updated = event.time
        match event:
            case events.Started():
                self.starts.append(event)
                self.ended = None
            case events.Generated():
                self.parts += event.parts
            case events.Planned():
                self.plans[event.step] = event
                self.failed_since_plan = False
            case events.Trained():
                self.outcomes[event.step] = event
            case events.Saved():
                self.saved[event.what][event.step] = event
            case events.Removed():
                self.saved[event.what].pop(event.step, None)
            case events.Incident():
                self.incidents.append(event)
            case events.Ended():
                self.ended = event
                self.failed_since_plan |= event.status == "failed"

    @property
    def step(self) -> int:
        """The last step with an outcome."""
        return max(self.outcomes, default=0)

    @property
    def cursor(self) -> int:
        """The position in the prompt stream up to which every group has a fate."""
        return self.plans[max(self.plans)].cursor if self.plans else 0

    @property
    def origin(self) -> events.Origin:
        """The settings and code now in force."""
        return self.starts[-1] if self.starts else self.record

    def retired(self) -> list[str]:
        """The prompts outside the active set, longest retired first."""
        retired: dict[str, None] = {}
        for plan in self.plans.values():
            for prompt_id in plan.restored:
                retired.pop(prompt_id, None)
            retired |= dict.fromkeys(plan.retired)
        return list(retired)

    def files(self) -> Iterator[File]:
        """Every committed file that has not been removed."""
        yield from (part.file for part in self.parts)
        entries: list[events.Entry] = [*self.plans.values(), *self.outcomes.values(), *self.evaluations.done.values()]
        entries += [saved for by_step in self.saved.values() for saved in by_step.values()]
        for entry in entries:
            yield from entry.committed()
