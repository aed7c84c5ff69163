"""Stored groups for each step, from this run or from others."""

import random
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from dataflow.errors import WorkerError
from rollout.imitation import Rendering, with_tokens
from rollout.records import derive_seed
from storage import images, tables
from storage.errors import InputError, RunError
from storage.events import Generated, Part
from storage.folder import File, Folder
from storage.groups import COLUMNS, Group, read_groups, summarise
from storage.history import History, read_record
from storage.ledger import Verdict
from storage.query import Query
from storage.rows import ROWS, sources_to_learn_from, training_sources
from storage.writer import Writer
from training.inputs import Inputs
from training.planning.selection import Selection
from training.workers.cluster import RunCluster

GROUPS_A_FILE = 256
Steps = Mapping[str, int | None]
"""By group, the step at which its own run trained it."""


class Candidate(NamedTuple):
    """A stored group that may be replayed, and where it is."""

    group_id: str
    folder: Folder
    file: File
    step: int | None = None
    """At which its own run trained it, if the query asks about that."""


class Replay:
    """Owns the groups that may be replayed: a fixed set from other runs, and a window on this run's newest."""

    def __init__(self, inputs: Inputs, selection: Selection, folder: Folder, history: History | None = None) -> None:
        """Reads and checks the sources, and changes nothing. `history` is that of a run to resume."""
        config = inputs.config
        self._selection, self._folder, self._pins = selection, folder, inputs.pins
        self._config, self._seed, self._per_step = config.replay, config.run.seed, config.replayed_per_step
        self._rendering, self._needs_teacher = inputs.rendering, config.train.objective.teacher_weight > 0
        self._sees_not, self._image_args = inputs.chat.images.why_not, config.model.image_args
        self._needs_logprobs = config.train.objective.loss != "sft"
        self._query = None if config.replay.query is None else Query(config.replay.query, ROWS)
        self._asks_step = bool(self._query and "step" in self._query.columns)
        sources = [folder if name == "self" else Folder(name) for name in config.replay.sources or ["self"]]
        self._own = any(source.url == folder.url for source in sources)
        self._window: deque[Candidate] = deque(maxlen=config.replay.window)
        found: dict[str, Candidate] = {}
        self.notes: list[str] = []
        """What to tell the user at the start."""
        for name, source in zip(config.replay.sources, sources, strict=False):
            if source.url == folder.url:
                continue
            if history and history.has_used("replay", "sources", name) and not read_record(source):
                if self._asks_step:
                    raise InputError(f"replay.query names step, which only {source.url} knows, and that run is gone")
                self.notes.append(f"{source.url} is gone, so only the groups that were copied in are replayed.")
                for file in (part.file for part in history.parts if part.replayed):
                    found |= {v.group.id: Candidate(v.group.id, folder, file) for v in self._verdicts(folder, file, {})}
            else:
                found |= {candidate.group_id: candidate for candidate in self._scan(source)}
        self._others = sorted(found.values(), key=lambda candidate: derive_seed(config.run.seed, candidate.group_id))
        # No more are copied in than the run can use.
        del self._others[config.run.steps * config.replayed_per_step :]

    def check_offline(self, history: History | None) -> None:
        """With nothing generated, there must be something to replay from the start."""
        if history and self._own:
            self.resume(history)
        if not self._others and not self._window:
            raise InputError("replay.fraction is 1, and there is nothing to replay: name a run in replay.sources")

    def resume(self, history: History) -> None:
        """Fill the window as it was when `history` ended."""
        cursor = history.cursor
        found: list[tuple[int, Candidate]] = []
        drawn = [source for source in training_sources(history) if source.part.positions and self._own]
        for source in sorted(drawn, key=lambda source: max(source.part.positions), reverse=True):
            if len(found) >= self._config.window and max(source.part.positions) < min(found)[0]:
                break
            groups = [g for g in read_groups(self._folder, [source.part], history.record.run_id) if g.position < cursor]
            steps = {group.id: source.steps[group.position] for group in groups}
            found += [(group.position, candidate) for group, candidate in self._own_candidates(groups, steps)]
        self._window.clear()
        self._window.extend(candidate for _, candidate in sorted(found, key=lambda pair: pair[0]))

    async def copy_in(self, cluster: RunCluster, writer: Writer) -> None:
        """Copy the other runs' groups into this one, so that it no longer depends on them. A worker moves the rows."""
        copied = [part for part in writer.history.parts if part.replayed]
        file_of = {group.id: group.rows[0].file for group in read_groups(self._folder, copied, "")}
        needed = sorted((c for c in self._others if c.group_id not in file_of), key=lambda candidate: candidate.file)
        rendering, skipped = self._rendering(writer.folder.signer), []
        for start in range(0, len(needed), GROUPS_A_FILE):
            some = needed[start : start + GROUPS_A_FILE]
            try:
                part, causes = await cluster.apply("copy", copy_groups, some, self._folder, rendering)
            except WorkerError as error:
                raise RunError(f"rows could not be copied from {some[0].folder.url}: {error.cause}") from None
            writer.commit(Generated(parts=[part]))
            skipped += causes
            file_of |= dict.fromkeys((candidate.group_id for candidate in some), part.file)
        if skipped:
            message = f"{len(skipped):,} imported conversation(s) are skipped, one because {skipped[0]}."
            cluster.record_incident("data", None, message)
        self._others = [c._replace(folder=self._folder, file=file_of[c.group_id]) for c in self._others]

    def observe(self, groups: Sequence[Group], step: int) -> None:
        """Fresh groups that have met their fate at `step` may be replayed from now on."""
        if self._own:
            steps = {group.id: step for group in groups}
            self._window.extend(candidate for _, candidate in self._own_candidates(groups, steps))

    def take(self, step: int) -> list[Verdict]:
        """The groups that `step` replays. The seed decides which, so a resumed run takes the same."""
        pool = [*self._others, *self._window]
        count = min(self._per_step, len(pool))
        if self._window:
            chosen = random.Random(derive_seed(self._seed, "replay", step)).sample(pool, count)
        else:
            # A fixed set is gone through in turn, so that each group is used once before any is used again.
            chosen = [pool[((step - 1) * count + n) % len(pool)] for n in range(count)]
        verdicts, steps = dict[str, Verdict](), {candidate.group_id: candidate.step for candidate in chosen}
        for file in dict.fromkeys(candidate.file for candidate in chosen):
            verdicts |= {verdict.group.id: verdict for verdict in self._verdicts(self._folder, file, steps)}
        return [verdicts[candidate.group_id] for candidate in chosen if candidate.group_id in verdicts]

    def _matching(self, folder: Folder, file: File, steps: Steps) -> set[int] | None:
        if self._query is None:
            return None
        table = tables.read(folder, file, columns=list({"group_id", *self._query.columns} - {"step"}))
        own = pa.array([steps.get(name) for name in table["group_id"].to_pylist()], pa.int32())
        return set(self._query.rows(table.append_column("step", own)).tolist())

    def _verdicts(self, folder: Folder, file: File, steps: Steps) -> Iterator[Verdict]:
        if (chosen := self._matching(folder, file, steps)) != set():
            groups = summarise(Part(file=file, rows=0), tables.read(folder, file, columns=COLUMNS), "")
            yield from filter(None, (self._selection.replay(group, chosen) for group in groups))

    def _own_candidates(self, groups: Iterable[Group], steps: Steps) -> Iterator[tuple[Group, Candidate]]:
        matching: dict[File, set[int] | None] = {}
        for group in (group for group in groups if self._selection.judge(group).fate == "trained"):
            file = group.rows[0].file
            if file not in matching:
                matching[file] = self._matching(self._folder, file, steps)
            if self._selection.replay(group, matching[file]):
                yield group, Candidate(group.id, self._folder, file, steps[group.id])

    def _scan(self, source: Folder) -> list[Candidate]:
        history = History(source)
        pins = history.record.pins
        if pins and pins.tokenizer != self._pins.tokenizer:
            raise InputError(f"replay.sources: {source.url} has another tokenizer, that of {pins.model}")
        if not pins and self._needs_logprobs:
            raise InputError(
                f'replay.sources: {source.url} holds text with no logprobs, so it needs train.algorithm="sft"'
            )
        if any(part.images for part in history.parts):
            if why_not := self._sees_not:
                raise InputError(f"replay.sources: {source.url} has images, and {why_not}")
            if (theirs := history.origin.config["model"]["image_args"]) != self._image_args:
                raise InputError(f"replay.sources: {source.url} has images for model.image_args={theirs}, so set that")
        if self._needs_teacher and not any(start.teacher for start in (history.record, *history.starts)):
            raise InputError(f"replay.sources: {source.url} had no teacher, so its rows cannot be distilled from")
        found, stored = list[Candidate](), sources_to_learn_from(history, self._query)
        for one in stored:
            asked = one.read(source, ["group_id", "step"]).to_pylist() if self._asks_step else []
            file, steps = one.part.file, {row["group_id"]: row["step"] for row in asked}
            found += [
                Candidate(v.group.id, source, file, steps.get(v.group.id)) for v in self._verdicts(source, file, steps)
            ]
        if not found:
            if self._query and not any(len(one.read(source, ["group_id"], self._query)) for one in stored):
                raise InputError(f"replay.query {self._query.text!r} matches no row of {source.url}")
            raise InputError(f"replay.sources: {source.url} has no group whose rewards vary, so nothing to learn from")
        return found


def copy_groups(candidates: Sequence[Candidate], target: Folder, rendering: Rendering) -> tuple[Part, list[str]]:
    """Write whole groups into `target` as one file. Imported text is tokenised on the way, once.

    Also returns, for each imported row that cannot be trained on, why.
    """
    wanted: dict[tuple[str, File], list[str]] = {}
    for candidate in candidates:
        wanted.setdefault((candidate.folder.url, candidate.file), []).append(candidate.group_id)
    read, shown = [], dict[File, None]()
    for (url, file), ids in wanted.items():
        read.append(tables.read(source := Folder(url), file).filter(pc.field("group_id").isin(ids)))
        for name in pc.list_flatten(read[-1]["images"]).unique().to_pylist():
            shown |= dict.fromkeys(images.write(target, [images.read(source, name)]))
    table = pa.concat_tables(read)
    table, skipped = with_tokens(table, rendering) if table["token_ids"].null_count else (table, [])
    file = tables.write(target, tables.new_path("trajectories/train", 0), table)
    return Part(file=file, rows=len(table), replayed=True, images=list(shown)), skipped
