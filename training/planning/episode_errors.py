"""What a run says and does about episodes that end in an error."""

from collections.abc import Sequence

from storage.errors import RunError
from storage.groups import Group
from training.monitoring.progress import Progress

BROKEN_STEPS = 3
ERRORS_SHOWN = 3


class EpisodeErrors:
    """Shows the first few kinds of error in episodes, and ends a run in which nothing can be scored."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._kinds_shown: set[str] = set()
        # So a driver's first step has to score something.
        self._broken_steps = BROKEN_STEPS - 1

    def check(self, step: int, groups: Sequence[Group]) -> None:
        if not groups:
            return
        errors = [error for group in groups for error in group.errors()]
        rows = [row for group in groups for row in group.rows]
        # A teacher's logprobs stand in for a reward that was not asked for, and never for one that has failed.
        scored = any(row.reward is not None or (row.teacher_kl is not None and not row.error) for row in rows)
        self._broken_steps = self._broken_steps + 1 if errors and not scored else 0
        if self._broken_steps >= BROKEN_STEPS:
            raise RunError(f"no episode of step {step} could be scored. The last error:\n{errors[-1]}")
        for error in errors:
            kind = error.splitlines()[-1].partition(":")[0]
            if kind not in self._kinds_shown and len(self._kinds_shown) < ERRORS_SHOWN:
                self._progress.warn(f"step {step}: {len(errors)} episode(s) are unscored, one because of:\n{error}")
                self._kinds_shown.add(kind)
