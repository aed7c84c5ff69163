"""Runs that are made from stored rollouts, with no training: what importing and rescoring share."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from storage import tables
from storage.errors import InputError
from storage.events import Ended, Metric, Planned, Record, Trained
from storage.folder import Folder
from storage.groups import Row
from storage.plan import Plan
from storage.writer import Writer, check_new
from training.planning import step_metrics, write_ledger
from training.selection import Verdict

_NEED_TOKENS = ("length_", "truncated_", "generated_", "staleness_", "score_")


class TextVerdict(Verdict):
    """On imported rows, which have no tokens and have not failed for that."""

    def fate_of(self, row: Row) -> str:
        return "failed" if row.reward is None else self.fate


def check_out(out: Folder, source: Folder) -> None:
    check_new(out)
    if f"{out.url}/".startswith(f"{source.url}/"):
        raise InputError(f"{out.url} lies inside {source.url}, which is to stay as it is: choose another --out")


@contextmanager
def new_run(folder: Folder, record: Record) -> Iterator[Writer]:
    """A run that is finished when the block ends. It cannot be resumed, so an error leaves nothing of it."""
    made = [path for path in (Path(folder.root), *Path(folder.root).parents) if folder.is_local and not path.exists()]
    before = set(folder.walk(""))
    writer = Writer(folder, record)
    try:
        yield writer
        writer.end(Ended(status="finished"))
    except BaseException:
        with suppress(OSError):
            folder.remove(sorted(set(folder.walk("")) - before))
            for path in made:
                os.rmdir(path)
        raise


def measured(metrics: Sequence[Metric], has_tokens: bool) -> list[Metric]:
    return [metric for metric in metrics if has_tokens or not metric.name.startswith(_NEED_TOKENS)]


def commit_step(writer: Writer, step: int, verdicts: list[Verdict], kept: Sequence[Metric] = (), **plan: Any) -> None:
    """Record the ledger and metrics of a step that trains nothing. `kept` adds numbers that the verdicts lack."""
    folder = writer.folder
    found = [*kept, *measured(step_metrics(step, verdicts, {}), writer.record.pins is not None)]
    metrics = list({(metric.dataset, metric.name): metric for metric in found}.values())
    empty = Plan(step=step, lr=0, settings={}, files=[], updates=[]).write(folder)
    writer.commit(Planned(step=step, plan=empty, ledger=write_ledger(folder, step, verdicts), **plan))
    files = [tables.write_metrics(folder, "metrics", step, metrics)]
    writer.commit(Trained(step=step, applied=[], execution=None, metrics=metrics, files=files))
