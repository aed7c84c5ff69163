"""What every view says of a run. It comes from the logs alone, so it needs neither Arrow nor pandas."""

import math
import socket
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, TypeVar

import psutil

from storage.events import Pins
from storage.history import History
from storage.layout import SAVED

T = TypeVar("T")
Series = dict[int, float]
"""Finite values by step, in step order."""

PHASES = {"generate": "waiting for rollouts", "plan": "planning", "train": "training", "publish": "publishing weights"}
PHASES |= {"save": "saving", "evaluate": "evaluating"}
SILENT_SECONDS = 900
MAX_DATASETS = 12
MAX_INCIDENTS = 10


class Overview:
    """What `rollbook show`, the report and a notebook's cell say about a run. It reads only the logs."""

    def __init__(self, history: History) -> None:
        self.history, self.path, self.step = history, history.folder.url, history.step
        self.name = clip(self.path.rstrip("/").rpartition("/")[2], 80)
        self.status = history.ended.status if history.ended else "running"
        self.steps = self.setting("run", "steps") if history.record.trains else None
        self.metrics: dict[str, Series] = defaultdict(dict)
        for step, outcome in history.outcomes.items():
            for dataset, name, value in outcome.metrics:
                if dataset is None and math.isfinite(value):
                    self.metrics[name][step] = value
        self.evals: dict[str, dict[str, Series]] = {}
        for step, result in sorted(history.evaluations.done.items()):
            for dataset, name, value in result.metrics:
                if math.isfinite(value):
                    self.evals.setdefault(dataset or "all", {}).setdefault(name, {})[step] = value

    def setting(self, section: str, key: str) -> Any:
        return self.history.origin.config.get(section, {}).get(key)

    @property
    def fine_tunes(self) -> bool:
        """Whether it imitates rows that it did not sample, so that their rewards say nothing about its model."""
        return self.setting("train", "algorithm") == "sft" and not any(self.metrics["generated_tokens"].values())

    def headlines(self) -> dict[str, Series]:
        """The curves that say how training goes, by their titles."""
        names = {"Loss": "loss"} if self.fine_tunes else {"Training reward": "reward_mean"}
        names |= {"KL from the teacher": "teacher_kl", "Held-out loss": "held_out_loss"}
        found = {title: self.metrics[name] for title, name in names.items()}
        if "Loss" in found:
            found["Loss"] = {
                step: loss for step, loss in found["Loss"].items() if self.metrics["trained_tokens"].get(step)
            }
        return {title: series for title, series in found.items() if series}

    def version_of(self, step: int) -> int:
        """The oldest version of the weights that sampled the rollouts of `step`."""
        return max(0, step - 1 - int(self.metrics["staleness_max"].get(step, 0)))

    def size(self) -> str:
        """Of the files that the log lists. Dumps, logs and the user's own files are not among them."""
        sizes = Counter[str]()
        for file in set(self.history.files()):
            place = file.path.partition("/")[0]
            sizes[place if place in (*SAVED, "images") else "rollouts and steps"] += file.size
        parts = ", ".join(f"{name} {in_bytes(size)}" for name, size in sizes.most_common())
        return f"{in_bytes(sizes.total())} ({parts})" if len(sizes) > 1 else parts and in_bytes(sizes.total())

    def facts(self) -> dict[str, str]:
        history, record, seconds = self.history, self.history.record, list(self.metrics["seconds"].values())
        progress = [f"step {self.step:,}" + (f" of {self.steps:,}" if self.steps else "")] * bool(
            self.steps or self.step
        )
        if seconds:
            progress.append(f"{duration(sum(seconds))} in steps, {mean(seconds[-10:]):.1f} s a step")
            if not history.ended and self.steps and not self.gone():
                progress.append(f"about {duration(max(0, self.steps - self.step) * mean(seconds[-10:]))} left")
        evaluating = [str(step) for step, job in history.evaluations.latest.items() if job.state == "running"]
        progress += [f"evaluating step {', '.join(evaluating)}"] * bool(evaluating and not history.ended)
        facts = {
            "Progress": ", ".join(progress),
            "Model": _model(record.pins),
            "Teacher": _model(history.origin.teacher),
            "Skipped": (count := sum(self.metrics["skipped_demonstrations"].values()))
            and f"{count:,.0f} demonstration(s)",
            "Made by": record.command != "train"
            and f"rollbook {record.command} {record.source or ''}"
            + (f" --step {record.parent.step}" if record.parent else "")
            + (f" --without {record.without!r}" if record.without else ""),
            "Resumed": (resumes := len(history.starts) - 1 - bool(record.parent)) > 0 and f"{resumes} time(s)",
            "On disk": self.size(),
            "Error": history.ended and history.ended.error,
        }
        return {label: clip(text, 2000) for label, text in facts.items() if text}

    def gone(self) -> str | None:
        """Why the driver seems to have died without a word, if it does."""
        history = self.history
        if history.ended:
            return None
        if history.starts and (started := history.starts[-1]).host == socket.gethostname():
            try:
                process = psutil.Process(started.pid)
                # A process that is younger than the event has only been given the same number.
                alive = process.status() != psutil.STATUS_ZOMBIE and process.create_time() < started.time + 5
            except psutil.Error:
                alive = False
            return None if alive else f"process {started.pid} on this machine has ended"
        silent = time.time() - max([history.updated, *(job.time for job in history.evaluations.latest.values())])
        usual = max(list(self.metrics["seconds"].values())[-50:], default=0)
        return f"nothing has been committed for {duration(silent)}" if silent > max(SILENT_SECONDS, 5 * usual) else None

    def phases(self) -> list[tuple[str, str, float]]:
        """Each phase that took time: its name, how long, and its share of all phases."""
        totals = {label: sum(self.metrics[f"{name}_seconds"].values()) for name, label in PHASES.items()}
        return [(label, duration(total), total / sum(totals.values())) for label, total in totals.items() if total]

    def scores(self, dataset: str) -> dict[str, tuple[Series, Series]]:
        """The few numbers that say how good a model is on `dataset`, each with its standard errors."""
        found = self.evals[dataset]
        names = [name for name in found if "stderr" not in name]
        if passes := [name for name in names if name.startswith("pass_at_")]:
            names = [name for name in (passes[0], passes[-1], "reward_mean") if name in found]
        # lm-eval writes the error of "acc,none" as "acc_stderr,none".
        errors = {name: "{}_stderr{}{}".format(*name.removesuffix("_mean").partition(",")) for name in names[:3]}
        return {name: (found[name], found.get(error, {})) for name, error in errors.items()}

    def evaluations(self) -> list[list[str]]:
        """Rows of one length: for each data set, a few steps from the first to the last, and the best."""
        rows, best = [], self.history.evaluations.best() if len(self.history.evaluations.done) > 1 else None
        for dataset in list(self.evals)[:MAX_DATASETS]:
            scores, lengths = self.scores(dataset), self.evals[dataset].get("length_mean", {})
            steps = sorted({step for values, _ in scores.values() for step in values})
            for step in sorted({*spread(steps, 6), *(step for step in steps if step == best)}):
                cells = [_score(name, values.get(step), errors.get(step)) for name, (values, errors) in scores.items()]
                cells += [""] * (3 - len(cells)) + [f"{lengths[step]:,.1f} tokens" if step in lengths else ""]
                rows.append([clip(dataset, 60), f"step {step}", *cells, "best" * (step == best)])
        if len(self.evals) > MAX_DATASETS:
            rows.append([f"{len(self.evals) - MAX_DATASETS} more in run.evals()", *[""] * 6])
        return rows

    def incidents(self) -> list[str]:
        """The newest failures and recoveries, failed evaluations among them, oldest first."""
        found = [
            (job.time, f"step {step}: the evaluation failed: {job.error}")
            for step, job in self.history.evaluations.latest.items()
            if job.state == "failed"
        ]
        for one in self.history.incidents:
            who = one.role + (f" on {one.worker}" if one.worker else "")
            took = "" if one.recovered_in is None else f" (recovered in {one.recovered_in:.1f} s)"
            found.append((one.time, f"step {one.step}: {who}: {one.message}{took}"))
        earlier = [f"{len(found) - MAX_INCIDENTS:,} earlier ones are in the run's log"] * (len(found) > MAX_INCIDENTS)
        return earlier + [clip(text, 400) for _, text in sorted(found)[-MAX_INCIDENTS:]]


def mean(values: Sequence[float]) -> float:
    """NaN for no values, which makes every comparison with it false."""
    return sum(value / len(values) for value in values) if values else math.nan


def spread(items: Sequence[T], count: int) -> list[T]:
    """At most `count` of `items`, evenly spaced from the first to the last."""
    count = min(count, len(items))
    return [items[n * (len(items) - 1) // max(1, count - 1)] for n in range(count)]


def thin(series: Series, count: int) -> tuple[list[float], list[float]]:
    """The steps and values of at most `count` points, each the mean of neighbouring steps."""
    steps, values, count = list(series), list(series.values()), min(count, len(series))
    cuts = [slice(len(steps) * n // count, len(steps) * (n + 1) // count) for n in range(count)]
    return [sum(steps[cut]) / len(steps[cut]) for cut in cuts], [mean(values[cut]) for cut in cuts]


def clip(text: str, limit: int | None) -> str:
    """The two ends of a long text, since an answer or a cause tends to come last."""
    return text if limit is None or len(text) <= limit else f"{text[: limit // 2]} […] {text[-limit // 2 :]}"


def score_label(name: str) -> str:
    return clip(name.replace("pass_at_", "pass@").replace("reward_mean", "reward"), 60)


def _model(pins: Pins | None) -> str | None:
    if pins and pins.parent:
        return f"step {pins.parent.step} of the run {pins.parent.run}"
    return pins.model if pins else None


def _score(name: str, value: float | None, error: float | None) -> str:
    numbers = [format(n, ".1%" if name.startswith("pass_at_") else ".3f") for n in (value, error) if n is not None]
    return "" if value is None else f"{score_label(name)} {' ± '.join(numbers)}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def in_bytes(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
