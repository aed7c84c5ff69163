"""A job's progress in a terminal or a notebook, or as plain lines anywhere else."""

import json
import threading
import time
from collections import deque
from contextlib import nullcontext
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from rollout.text import common_length
from storage import tables
from storage.prompts import text_of
from storage.run import Run
from storage.terminal import plain
from storage.views.findings import collapsed
from storage.views.overview import Overview, clip
from training.monitoring.progress import Evaluated, Note, Progress, StepDone


def follow(progress: Progress, over: threading.Event, timeout: float | None) -> bool:
    """Show `progress` until `over` is set, and say whether that was within `timeout`."""
    console = Console(highlight=False, soft_wrap=True)
    deadline = None if timeout is None else time.monotonic() + timeout
    live = console.is_interactive and not console.is_jupyter
    latest, recent = "", deque[float](maxlen=10)
    with Live(console=console, auto_refresh=False, transient=True) if live else nullcontext() as display:
        while True:
            ended = over.wait(0.1)
            while progress.news:
                match progress.news.popleft():
                    case Note(text, warning):
                        console.print(Text(plain(text), "yellow" if warning else ""))
                    case Evaluated() as result:
                        for line in evaluation_lines(result):
                            console.print(Text(plain(line), "cyan"))
                    case StepDone() as done:
                        recent.append(done.overall["seconds"])
                        left = timedelta(seconds=round(max(0, progress.steps - done.step) * sum(recent) / len(recent)))
                        latest = f"{_numbers(done.overall)}  {left} left"
                        if not live:
                            print(f"step {done.step}/{progress.steps}  {latest}", flush=True)
            if isinstance(display, Live):
                display.update(_panel(progress, latest), refresh=True)
            if ended or (deadline is not None and time.monotonic() > deadline):
                return ended


def _numbers(metrics: dict[str, float]) -> str:
    if not metrics.get("generated_tokens") and "logprob_gap" not in metrics:
        # In fine-tuning, any reward is that of the stored rows, and not the model's.
        metrics = {name: value for name, value in metrics.items() if name != "reward_mean"}
    if "teacher_kl" in metrics and metrics["unscored"] == metrics["episodes"]:
        metrics = metrics | {"unscored": 0}
    shown = {
        "reward_mean": "reward {:.3f}",
        "loss": "loss {:+.4f}",
        "held_out_loss": "held-out loss {:.4f}",
        "teacher_kl": "KL from the teacher {:.3f}",
        "tokens_per_second": "{:,.0f} tokens/s",
        "staleness_mean": "staleness {:.1f}",
        "seconds": "{:.1f} s",
    }
    parts = [form.format(metrics[name]) for name, form in shown.items() if metrics.get(name, 0) == metrics.get(name)]
    parts += [
        f"{metrics[name]:.0f} {name.replace('_', ' ')}"
        for name in ("unscored", "skipped_prompts", "skipped_demonstrations")
        if metrics.get(name)
    ]
    return "  ".join(parts + ["no update"] * (not metrics["applied"]))


def _panel(progress: Progress, latest: str) -> Table:
    bar = Table.grid(padding=(0, 2))
    doing = Text(progress.activity, "dim")
    bar.add_row(f"step {progress.step}/{progress.steps}", ProgressBar(progress.steps or 1, progress.step, 30), doing)
    panel = Table.grid()
    panel.add_row(bar)
    panel.add_row(Text(latest))
    return panel


def evaluation_lines(result: Evaluated) -> list[str]:
    by_set: dict[str | None, dict[str, float]] = {}
    for dataset, name, value in result.metrics:
        by_set.setdefault(dataset, {})[name] = value
    lines = []
    for dataset, numbers in by_set.items():
        parts = [f"{name} {value:.4g}" for name, value in list(numbers.items())[:6]]
        if "prompts" in numbers and "pass_at_1" in numbers:
            parts = [
                f"pass@{name[8:]} {value:.1%} ± {numbers[f'{name}_stderr']:.1%}"
                for name, value in numbers.items()
                if name.startswith("pass_at_") and name[8:].isdigit()
            ]
            parts += [f"reward {numbers['reward_mean']:.3f} ± {numbers['reward_stderr']:.3f}"]
            parts += [
                f"{numbers[n]:.0f} {n.replace('_', ' ')}"
                for n in ("prompts", "unscored", "skipped_prompts")
                if numbers[n]
            ]
        lines.append(
            f"{dataset} at step {result.step}:  {'  '.join(parts).replace(' ± nan%', '').replace(' ± nan', '')}"
        )
    return lines


def closing_lines(run: Run) -> list[str]:
    """The score before and after, a few answers, and where things are."""
    history, lines = run._now(), [""]
    results = [result for _, result in sorted(history.evaluations.done.items())]
    if len(results) > 1:
        first, last = ({(m.dataset, m.name): m.value for m in result.metrics} for result in (results[0], results[-1]))
        for dataset in dict.fromkeys(
            dataset for dataset, name in last if name == "pass_at_1" and (dataset, name) in first
        ):
            change = [f"{first[dataset, 'pass_at_1']:.1%} -> {last[dataset, 'pass_at_1']:.1%} passed"]
            if (key := (dataset, "reward_mean")) in first and key in last:
                change.append(f"reward {first[key]:.3f} -> {last[key]:.3f}")
            lines.append(f"{dataset}, step {results[0].step} -> {results[-1].step}: {', '.join(change)}")
    overview = Overview(history)
    for title, series in overview.headlines().items():
        if title != "Training reward" or len(results) < 2:
            start, end = min(series), max(series)
            lines.append(f"{title}, step {start} -> {end}: {series[start]:.3f} -> {series[end]:.3f}")
    if skipped := overview.facts().get("Skipped"):
        lines.append(f"Skipped {skipped}.")
    for found in collapsed(overview):
        lines += ["", f"{found.title}. {found.text}", f"  {found.command}"]
    sampled = [] if overview.fine_tunes else [part for part in history.parts if part.positions][-1:]
    if parts := [part for part in (results[-1].parts if results else []) or sampled if part.rows]:
        rows = range(0, parts[0].rows, -(-parts[0].rows // 3))
        columns = ["task", "prompt", "messages", "reward"]
        for row in tables.read(history.folder, parts[0].file, columns=columns, rows=rows).to_pylist():
            lines += ["", *_sample(row)]
    lines += ["", f"Run:    {run.path}"]
    if history.saved["model"]:
        lines.append(f"Model:  {run.model_path()}")
    return [plain(line) for line in lines]


def _sample(row: dict[str, Any]) -> list[str]:
    """The question, and the last few messages after it."""
    asked, messages = json.loads(row["task"])["messages"], json.loads(row["messages"])
    later = messages[min(common_length(asked, messages), len(messages) - 1) :][-3:]
    texts = [("", text_of(row)), *(("> " if one["role"] == "assistant" else "| ", one.get("content")) for one in later)]
    lines = [f"  {mark}{clip(' '.join(str(text).split()), 200)}" for mark, text in texts]
    return [*lines[:-1], f"{lines[-1]}  (reward {'none' if row['reward'] is None else format(row['reward'], 'g')})"]
