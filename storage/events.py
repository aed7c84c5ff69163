"""Everything that a run's record and logs can say. These classes are the stored format."""

import secrets
import time
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from storage.folder import File

FORMAT = 2
IMPORTS = "<imports>"
"""In stored code, the entry that says how the files import each other. Files that stand alone need none."""


class Stored(BaseModel):
    """The base of all that is written as JSON. It never changes once it is made."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")


class Parent(Stored):
    """The run and the step that a model or a fork comes from."""

    run: str
    run_id: str
    step: int
    named: str = ""
    """As the config named it, such as /runs/sft@best. On a resume that name still means this step."""


class Pins(Stored):
    """What must stay the same for a run's rows and checkpoints to keep their meaning."""

    model: str
    revision: str | None = None
    """The hub commit of `model`; None for a folder."""
    weights: str
    tokenizer: str
    data: str | None = None
    """None if the run draws no prompts."""
    parent: Parent | None = None


class Origin(Stored):
    """The settings and software with which a driver began."""

    config: dict[str, Any] = {}
    code: dict[str, str] = {}
    """The text of the user's files, by path. A project of several also has an entry `IMPORTS`."""
    packages: dict[str, str] = {}
    prompts: str | None = None
    """The fingerprint of the training prompts. It differs from `Pins.data` once a change has been accepted."""
    demonstrations: str | None = None
    """The fingerprint of the demonstrations."""
    teacher: Pins | None = None
    working_directory: str | None = None
    """What relative paths in the config start from."""
    git_commit: str | None = None
    git_dirty: bool | None = None


class Record(Origin):
    """`run.json`, which is written once."""

    format: int = FORMAT
    run_id: str = Field(default_factory=lambda: secrets.token_hex(4))
    command: str = "train"
    """What made the run: train, eval, fork, reproduce, rescore or import."""
    source: str | None = None
    """What it was forked, reproduced, rescored or imported from."""
    parent: Parent | None = None
    """For a fork, the last step that it shares with its source."""
    without: str | None = None
    """For a reproduction, the query whose rows were left out."""
    pins: Pins | None = None
    time: float = Field(default_factory=time.time)
    signed: bool = False
    """Whether its files have had signed names from the start."""

    @property
    def trains(self) -> bool:
        """Whether its steps come one after another, and training can go on from them."""
        return self.command in ("train", "fork", "reproduce")


class Missing(NamedTuple):
    """An episode that left no row. It failed if it has an error; otherwise its agent rejected it."""

    position: int
    prompt_id: str
    dataset: str
    error: str | None


class Part(Stored):
    """One Parquet file of whole groups."""

    file: File
    rows: int
    positions: list[int] = []
    """The groups' positions in the prompt stream, if this run drew them."""
    missing: list[Missing] = []
    replayed: bool = False
    """Whether these groups were copied from another run, to be replayed."""
    step: int | None = None
    """If these are demonstrations, the step that trains on them."""
    images: list[File] = []
    """Those that its rows show. Other parts may list the same."""

    def files(self) -> tuple[File, ...]:
        return self.file, *self.images


class Metric(NamedTuple):
    """One number about a step or an evaluation."""

    dataset: str | None
    """None for a number about all data sets."""
    name: str
    value: float


class Entry(Stored):
    """What every event of a log has."""

    id: str = Field(default_factory=lambda: secrets.token_hex(8))
    """Tells a writer whether the manifest that it reads back is its own."""
    time: float = Field(default_factory=time.time)

    def committed(self) -> Iterator[File]:
        """The files that this event makes part of the run."""
        return iter(())


class Started(Entry, Origin):
    """A driver took the run over, which fences every earlier one."""

    kind: Literal["started"] = "started"
    writer: int
    host: str
    pid: int
    repair: bool = False
    """Whether this is `rollbook repair`. What earlier drivers left uncommitted is the user's from then on."""
    lost: list[str] = []
    """Committed files that the repair found damaged, and that the run goes on without."""

    @property
    def signer(self) -> str:
        """What this driver signs its files' names with."""
        return self.id[:8]


class Generated(Entry):
    """Finished groups were stored."""

    kind: Literal["generated"] = "generated"
    parts: list[Part]


class Planned(Entry):
    """What a step will train on, committed before the optimiser sees it."""

    kind: Literal["planned"] = "planned"
    step: int
    plan: File
    ledger: File
    cursor: int
    """Every position in the prompt stream before this one has a fate or was passed over."""
    retired: list[str] = []
    """Prompts that leave the active set with this step."""
    restored: list[str] = []
    """Prompts that return to it."""
    shown: int = 0
    """As `cursor`, in the stream of demonstrations."""
    parts: list[Part] = []
    """The step's demonstrations. They become rows of the run with its outcome, so a new plan brings its own."""
    held_out: list[File] = []
    """The rows whose loss is measured after the step, and their images."""

    def committed(self) -> Iterator[File]:
        return iter((self.plan, self.ledger, *(file for part in self.parts for file in part.files()), *self.held_out))


class Execution(Stored):
    """What decides a step's rounding. The split into micro-batches is a function of these and of the plan."""

    ranks: int
    threads: int
    micro_batch_tokens: int
    packing: Literal["trees", "rows"] | None = None
    """Prefix trees or padded rows. None is the rule of the first release: trees for a few families, and for the rest
    rows with all their logits at once."""
    balanced: bool = False
    """Whether micro-batches were dealt to the ranks by their cost. The first release dealt them by their tokens."""
    replicas: int = 1
    """How many copies of the model the ranks held between them."""


class Trained(Entry):
    """A step's outcome."""

    kind: Literal["trained"] = "trained"
    step: int
    applied: list[bool]
    """For each update of the plan, whether the optimiser took it."""
    execution: Execution | None
    """None in an imported run."""
    metrics: list[Metric]
    files: list[File]

    def committed(self) -> Iterator[File]:
        return iter(self.files)


class Saved(Entry):
    """A checkpoint to resume from, or a Hugging Face model."""

    kind: Literal["saved"] = "saved"
    what: Literal["checkpoint", "model"]
    step: int
    path: str
    files: list[File]
    evaluate: bool = False
    """Whether this model is due to be evaluated."""
    stamps: dict[str, str] = {}
    """By path, what shows without a read that a file has not been touched since."""

    def committed(self) -> Iterator[File]:
        return iter(self.files)


class Removed(Entry):
    """A checkpoint or model is no longer part of the run. Its files are deleted afterwards."""

    kind: Literal["removed"] = "removed"
    what: Literal["checkpoint", "model"]
    step: int


class Incident(Entry):
    """A failure, or the recovery from one."""

    kind: Literal["incident"] = "incident"
    step: int
    role: str
    worker: str | None = None
    message: str
    recovered_in: float | None = None
    """Seconds since the failure; None if this is the failure."""


class Ended(Entry):
    """How a driver ended. One that is killed commits none."""

    kind: Literal["ended"] = "ended"
    status: Literal["finished", "stopped", "failed"]
    error: str | None = None


class Evaluation(Entry):
    """A change in the state of one step's evaluation. These make up the evaluation log."""

    kind: Literal["evaluation"] = "evaluation"
    step: int
    state: Literal["running", "done", "failed", "logged"]
    error: str | None = None
    metrics: list[Metric] = []
    parts: list[Part] = []
    files: list[File] = []

    def committed(self) -> Iterator[File]:
        return iter((*self.files, *(file for part in self.parts for file in part.files())))


Event = Started | Generated | Planned | Trained | Saved | Removed | Incident | Ended | Evaluation
EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="kind")])
