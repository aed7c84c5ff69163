"""A run and its rollouts as text for a terminal."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

from storage.terminal import plain
from storage.views.findings import findings
from storage.views.overview import Overview, Series, clip, thin

if TYPE_CHECKING:
    from storage.views.rollouts import Rollout

WIDTH = 60
HEIGHT = 6


def summary(run: Overview) -> str:
    remarks = []
    for found in findings(run):
        text = f"{'!' if found.warning else '-'} {found.title}. {_line(found.text)}"
        remarks += [
            *textwrap.wrap(text, 98, subsequent_indent="  "),
            *[f"    {_line(found.command)}"] * bool(found.command),
        ]
    sections = {
        f"{_line(run.path)}: {run.status}": table(list(run.facts().items())) or ["Nothing is committed yet."],
        "Worth a look": remarks,
        **{title: curve(series) for title, series in run.headlines().items()},
        "Evaluations": table(run.evaluations()),
        "Time": table([(name, time, f"{share:4.0%} {'█' * round(share * 30)}") for name, time, share in run.phases()]),
        "Failures and recoveries": [_line(text) for text in run.incidents()],
    }
    return "\n\n".join("\n  ".join([title, *lines]) for title, lines in sections.items() if lines)


def rollout_text(rollout: Rollout, turns: Sequence[tuple[str, str]], limit: int | None = None) -> str:
    """Every line of the `turns` is marked with its speaker, so that none can pass for a line of ours."""
    row = rollout.row
    lines = [_line(f"{row['trajectory_id']}: {', '.join(rollout.facts())}")]
    for speaker, text in (*turns, ("error", row["error"] or "")):
        mark = {"given": "|", "error": "!"}.get(speaker, ">")
        lines += [f"  {mark} {line}" for line in plain(clip(text, limit)).splitlines()]
    return "\n".join(lines)


def _line(text: str) -> str:
    return " ".join(plain(text).splitlines())


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    columns = [[_line(cell) for cell in column] for column in zip(*rows, strict=True) if any(column)]
    widths = [max(map(len, column)) for column in columns]
    return ["   ".join(map(str.ljust, row, widths)).rstrip() for row in zip(*columns, strict=True)]


def curve(series: Series, form: str = "{:.3f}") -> list[str]:
    if not series:
        return []
    values = thin(series, WIDTH)[1]
    low, high, width = min(values), max(values), WIDTH // len(values)
    eighths = [1 + round((value - low) / ((high - low) or 1) * (HEIGHT * 8 - 1)) for value in values]
    labels = {0: form.format(low), HEIGHT - 1: form.format(high)}
    margin, lines = max(map(len, labels.values())), []
    for row in reversed(range(HEIGHT if high > low else 1)):
        bars = "".join(" ▁▂▃▄▅▆▇█"[min(8, max(0, height - 8 * row))] * width for height in eighths)
        lines.append(f"{labels.get(row, ''):>{margin}} │{bars}".rstrip())
    first, last = f"step {min(series)}", f"{max(series):,}" * (len(series) > 1)
    return [*lines, f"{'':{margin}}  {first}{last:>{width * len(values) - len(first)}}".rstrip()]
