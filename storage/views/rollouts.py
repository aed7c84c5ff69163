"""A few stored rollouts, found by reading as few files as possible."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from storage import tables
from storage.errors import InputError
from storage.events import Part
from storage.folder import File
from storage.history import History
from storage.plan import Plan
from storage.query import Query
from storage.views.overview import clip, spread


@dataclass(frozen=True)
class Rollout:
    """A stored trajectory, and what became of it."""

    row: dict[str, Any]
    """Its columns in the trajectories table."""
    step: int | None = None
    """The step that it was evaluated at, or that gave it its fate."""
    fate: str | None = None
    advantage: float | None = None

    def facts(self) -> list[str]:
        row = self.row
        shown = row["min_version"] is None and bool(row["token_ids"]) and row["finish_reason"] == "stop"
        facts = [
            self.step is not None and f"step {self.step}",
            clip(" ".join(filter(None, (row["split"], row["dataset"]))), 80),
            "demonstration" if shown else "unscored" if row["reward"] is None else f"reward {row['reward']:.4g}",
            self.advantage and not shown and f"advantage {self.advantage:+.2f}",
            self.fate != "trained" and self.fate,
            row["finish_reason"] == "length" and "cut off",
            row["answer"] and f"answer: {clip(row['answer'], 80)}",
        ]
        return [fact for fact in facts if fact]


class Rollouts:
    """Finds a run's stored rollouts for a person to read, by step or by query."""

    def __init__(self, history: History) -> None:
        self._history, self._folder = history, history.folder
        self._steps = sorted(history.plans)
        self._ledger = cache(self._read_ledger)

    def matching(self, text: str | None, step: int | None) -> Iterator[Rollout]:
        """Those that match the query `text`, of `step` or else newest first. A file is read only when it is reached."""
        history, query = self._history, None if text is None else Query(text, tables.TRAJECTORIES)
        if step is None:
            for part, evaluated in self._newest_first():
                yield from (self._placed(row, part, evaluated) for row in self._read(part.file, query=query))
            return
        if step not in history.plans and step not in history.evaluations.done:
            raise InputError(f"{self._folder.url} has no rollouts of step {step}; it is at step {history.step}")
        if planned := history.plans.get(step):
            # The steps of an imported run may have gaps.
            ledger, first = self._ledger(step), max([0, *(history.plans[n].cursor for n in self._steps if n < step)])
            files = [part.file for part in history.parts if any(first <= n < planned.cursor for n in part.positions)]
            for file in dict.fromkeys(files + Plan.read(self._folder, planned.plan).files):
                rows = (row for row in self._read(file, query=query) if row["trajectory_id"] in ledger)
                yield from (Rollout(row, step, *ledger[row["trajectory_id"]]) for row in rows)
        for part in history.evaluations.done[step].parts if step in history.evaluations.done else ():
            yield from (Rollout(row, step) for row in self._read(part.file, query=query))

    def named(self, trajectory_id: str) -> Rollout:
        query = Query(f"trajectory_id == {str(trajectory_id)!r}", tables.TRAJECTORIES)
        # An id that Rollbook made names its group's position, and so the likely files.
        position = int(found[1]) if (found := re.search(r"-g(\d{1,18})-", str(trajectory_id))) else None
        for part, evaluated in sorted(self._newest_first(), key=lambda pair: position not in pair[0].positions):
            for row in self._read(part.file, query=query):
                return self._placed(row, part, evaluated, self._steps if part.replayed else ())
        raise InputError(
            f"{self._folder.url} has no trajectory {trajectory_id!r}; see run.trajectories().trajectory_id"
        )

    def sample(self, count: int) -> list[Rollout]:
        """About `count`, newest first and spread over the run. Each evaluation gives the same prompts."""
        history, chosen = self._history, list[Rollout]()
        results = spread([result for _, result in sorted(history.evaluations.done.items()) if result.parts], 3)
        sources: list[tuple[list[Part], int | None, int]] = [(history.parts, None, count * 2 // 3)]
        sources += [(result.parts, result.step, count // 3 // len(results)) for result in results]
        for parts, evaluated, share in sources:
            parts = spread([part for part in parts if part.rows], max(2, share // 4))
            for part in parts:
                rows = self._read(part.file, rows=spread(range(part.rows), max(1, share // len(parts))))
                chosen += [self._placed(row, part, evaluated) for row in rows]
        return sorted(chosen, key=lambda rollout: -(history.step + 1 if rollout.step is None else rollout.step))

    def _newest_first(self) -> list[tuple[Part, int | None]]:
        """Every part, with the step of its evaluation if it is of one."""
        history = self._history
        parts: list[tuple[Part, int | None]] = [(part, None) for part in reversed(history.parts)]
        parts += [(part, step) for step, result in history.evaluations.done.items() for part in result.parts]
        ages = (
            step if step is not None else part.step or self._step_of(max(part.positions, default=0))
            for part, step in parts
        )
        return [pair for _, pair in sorted(zip(ages, parts, strict=True), key=lambda aged: -aged[0])]

    def _step_of(self, position: int) -> int:
        """The step whose plan gives the group at `position` its fate, or else the next to be planned."""
        index = bisect_right(self._steps, position, key=lambda step: self._history.plans[step].cursor)
        return self._steps[index] if index < len(self._steps) else max(self._steps[-1:], default=0) + 1

    def _placed(self, row: dict[str, Any], part: Part, evaluated: int | None, steps: Iterable[int] = ()) -> Rollout:
        if evaluated is None:
            for step in steps or [part.step or self._step_of(row["position"] or 0)]:
                if step in self._history.plans and (entry := self._ledger(step).get(row["trajectory_id"])):
                    return Rollout(row, step, *entry)
        return Rollout(row, evaluated)

    def _read_ledger(self, step: int) -> dict[str, tuple[str, float | None]]:
        entries = tables.read(self._folder, self._history.plans[step].ledger, tables.LEDGER).to_pylist()
        return {entry["trajectory_id"]: (entry["fate"], entry["advantage"]) for entry in entries}

    def _read(self, file: File, **which: Any) -> Iterator[dict[str, Any]]:
        table = tables.read(self._folder, file, columns=_COLUMNS, **which)
        return (table.slice(n, 1).to_pylist()[0] for n in range(len(table)))


_COLUMNS = ["trajectory_id", "position", "split", "dataset", "prompt", "completion", "answer", "reward", "passed"]
_COLUMNS += ["error", "finish_reason", "token_ids", "logprobs", "versions", "teacher_logprobs", "min_version"]
