"""Every setting of a run. Importing this takes only pydantic."""

import math
import os
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self, TypeVar, cast, get_args

from pydantic import BaseModel, BeforeValidator, Field, field_validator, model_validator

from dataflow.placement import EPISODES, EVALUATOR, GENERATOR, TEACHER, TRAINER, Needs
from rollout.agents.config import AgentConfig
from rollout.code import is_code
from rollout.data.config import DataConfig
from rollout.engines.config import EngineConfig, Vision
from rollout.rewards.config import RewardConfig
from rollout.section import Command, Section
from storage.errors import nearest
from training.algorithms.advantages import ADVANTAGES
from training.algorithms.presets import LOSS_NAMES, PRESETS, Average, Importance, Objective

T = TypeVar("T")
Listed = Annotated[list[T], BeforeValidator(lambda given: given if isinstance(given, list | tuple) else [given])]
Location = Annotated[str, BeforeValidator(lambda given: os.fspath(given) if isinstance(given, os.PathLike) else given)]
Share = Annotated[float, Field(ge=0, le=1)]


class RunConfig(Section):
    dir: Location | None = Field(None, min_length=1)
    """The run directory: a folder, or an s3://, gs:// or az:// URL. By default a new folder in runs/."""
    steps: int = Field(100, ge=1)
    """Train up to this step. Raise it to extend a finished run."""
    seed: int = Field(0, ge=0)
    """Decides the order of prompts, every sample and LoRA's first weights."""


class ModelConfig(Section):
    name: Location = Field(min_length=1)
    """A Hugging Face hub id or a folder, of a model or of a PEFT adapter. Or a run: RUN, RUN@12 or RUN@best."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """What generators and trainer compute in: by default float32 on a CPU and bfloat16 on a GPU."""
    lora_rank: int = Field(0, ge=0, le=512)
    """Train an adapter of this rank on every linear layer, with alpha at twice the rank. 0 trains all weights."""
    vision: Vision | None = None
    """Whether the vision tower is frozen, as by default, or trained. vLLM needs it set if only tools bring images."""
    image_args: dict[str, Any] = {}
    """Arguments for the model's image processor, such as do_image_splitting or max_pixels."""


class TeacherConfig(Section):
    name: Location | None = Field(None, min_length=1)
    """The model whose logprobs train.algorithm=distill follows. It takes what model.name takes."""
    workers: int | None = Field(None, ge=0)
    """Workers that only teach. By default one if a device is to spare; with none, it takes turns with generators."""
    tensor_parallel: int | None = Field(None, ge=1)
    """How many GPUs one of those workers spans. By default rollout.tensor_parallel."""


class RolloutConfig(AgentConfig, EngineConfig):
    workers: int | None = Field(None, ge=1)
    """How many generators. By default about half the devices."""
    episode_workers: int | None = Field(None, ge=0)
    """Workers with no GPU that play and score the episodes. By default those that were started with --role episodes."""
    group_size: int = Field(8, ge=1)
    """Episodes for each prompt."""
    max_group_size: int | None = Field(None, ge=3)
    """Vary a group's size from 2 to this, by how its prompt last fared. The mean stays rollout.group_size."""
    max_new_tokens: int = Field(256, ge=1)
    """The most tokens in one reply."""
    temperature: float = Field(1.0, gt=0)
    """The sampling temperature. The trainer's logprobs use it too."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample only from the likeliest tokens that make up this probability."""
    max_staleness: int | None = Field(None, ge=0)
    """How many versions old a token may be when it is trained. By default 0 on one device and 1 on more."""
    max_concurrent: int = Field(1024, ge=1)
    """The most episodes in flight for each generator."""


class TrainConfig(Section):
    workers: int | None = Field(None, ge=1)
    """How many FSDP ranks. By default about half the devices."""
    replicas: int | None = Field(None, ge=1)
    """How many copies of the model the ranks hold. By default one for each machine if it fits there, and else one."""
    prompts_per_step: int = Field(8, ge=1)
    """Groups in one step, replayed ones included. A step has as many demonstrations."""
    epochs: int | None = Field(None, ge=1)
    """Passes over data.demonstrations. In fine-tuning this sets run.steps, and is 1 if neither is given."""
    lr: float = Field(1e-6, ge=0)
    """AdamW's peak learning rate. In fine-tuning on data.demonstrations it is 2e-5 by default."""
    warmup_steps: int = Field(0, ge=0)
    """Steps over which the rate rises to its peak."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate then falls, to reach 0 just after run.steps."""
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (0.9, 0.999)
    """AdamW's betas."""
    weight_decay: float = Field(0.0, ge=0)
    """AdamW's weight decay."""
    max_grad_norm: float = Field(1.0, ge=0)
    """Gradients are clipped to this norm; 0 leaves them alone."""
    updates: int = Field(1, ge=1)
    """Split each step's episodes into this many moves of the optimiser."""
    algorithm: Literal["grpo", "dr_grpo", "dapo", "gspo", "cispo", "rloo", "sft", "distill"] = "grpo"
    """A preset for the next seven keys."""
    advantage: str | None = None
    """standardised, centred, leave_one_out, fixed_baseline, one, or my.py:name."""
    loss: str | None = None
    """ppo, gspo, cispo, sft, or my.py:name."""
    clip_low: float | None = Field(None, ge=0, le=1)
    """The ratio is clipped below at 1 minus this."""
    clip_high: float | None = Field(None, ge=0)
    """The ratio is clipped above at 1 plus this."""
    average: Average | None = None
    """Average the loss over tokens, over episodes (sequences), or over episodes x rollout.max_new_tokens (fixed)."""
    importance: Importance | None = None
    """How a token's weight of trainer over sampler probability is bounded: truncate, mask, or none for no weight."""
    teacher_weight: Share | None = None
    """The teacher's share of a token's advantage. The reward has the rest."""
    importance_cap: float = Field(2.0, ge=1)
    """The bound of train.importance."""
    kl: float = Field(0.0, ge=0)
    """The weight of the KL divergence from the starting model."""
    entropy_bonus: float = 0.0
    """The weight of the policy's entropy, which is subtracted from the loss."""
    micro_batch_tokens: int | None = Field(None, ge=1)
    """Distinct tokens in one forward pass. By default 8,192 on a GPU. On a CPU, 512 or twice the longest prompt, up
    to 4,096."""
    activation_checkpointing: bool | None = None
    """Compute each layer again in the backward pass, to save memory. By default only once a GPU is half full."""
    compile: bool = True
    """On a GPU, compile the model's layers with torch.compile. It slows the first step, and speeds up the others."""
    cpu_offload: bool = False
    """Keep master weights and optimiser state in a GPU's host memory."""

    @field_validator("advantage", "loss")
    @classmethod
    def _known(cls, name: str | None, info: Any) -> str | None:
        known = LOSS_NAMES if info.field_name == "loss" else tuple(ADVANTAGES)
        if name is not None and name not in known and not is_code(name):
            raise ValueError(f"{name!r} is neither built in nor of the form my.py:name; {nearest(name, known)}")
        return name

    @property
    def objective(self) -> Objective:
        given = self.model_dump(include=set(Objective.model_fields), exclude_none=True)
        return Objective(**PRESETS[self.algorithm] | given)

    def lr_at(self, step: int, steps: int) -> float:
        if step <= self.warmup_steps:
            return self.lr * step / self.warmup_steps
        done = (step - 1 - self.warmup_steps) / (steps - self.warmup_steps)
        return (
            self.lr * {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[self.schedule]
        )


class FilterConfig(Section):
    groups: str | None = None
    """A query over a group's summary, such as "0 < pass_rate < 1". Only groups that match are trained."""
    refill: bool | None = None
    """Replace groups that are filtered, fail or have no signal. By default only for dapo."""
    max_refill: int = Field(8, ge=1)
    """A step stops refilling once it has drawn this many extra batches."""
    retire_above: Share | None = None
    """At each epoch's end, retire prompts whose newest group's pass rate is over this."""
    max_retire_fraction: Share = 0.5
    """The largest share of the active prompts that one epoch retires."""
    retry_fraction: Share = 0.1
    """The share of retired prompts that each epoch's end brings back, longest retired first."""
    favour_mixed: bool = False
    """Pass over prompts that are unlikely to give both a pass and a failure."""
    history: Listed[Location] = []
    """Earlier runs whose prompt statistics this run starts from."""


class ReplayConfig(Section):
    sources: Listed[Location] = []
    """Runs to replay from. By default this one, which run.dir or "self" also names."""
    query: str | None = None
    """Which stored rows may be trained, such as "passed and completion_tokens < 200"."""
    fraction: Share = 0.0
    """The share of each step's groups that is replayed. At 1 nothing is generated."""
    window: int = Field(4096, ge=1)
    """How many of this run's newest matching groups are replayed from."""


class CheckpointConfig(Section):
    every: int = Field(50, ge=1)
    """Steps between checkpoints. One is also written at the last step."""
    minutes: float = Field(30, gt=0)
    """A checkpoint is also written after any step that ends this long after the last one."""
    keep: int = Field(2, ge=1)
    """How many checkpoints, and how many models, are kept. The best model and those awaiting evaluation are too."""


class EvalConfig(Section):
    every: int | None = Field(None, ge=1)
    """Also export and evaluate the model of every such step. The first and the last are always evaluated."""
    samples: int = Field(1, ge=1)
    """Episodes for each prompt; pass@k is given up to this k."""
    temperature: float | None = Field(None, ge=0)
    """By default 0, which is greedy, for one sample and 1 for more."""
    top_p: float = Field(1.0, gt=0, le=1)
    """As rollout.top_p."""
    max_new_tokens: int | None = Field(None, ge=1)
    """By default rollout.max_new_tokens."""
    workers: int | None = Field(None, ge=0)
    """Workers that only evaluate. By default one if a device is to spare; with none, the generators do it."""
    max_concurrent: int = Field(1, ge=1)
    """The most evaluations that run at once."""
    command: Command = []
    """Your own harness, as a list of arguments in which {model}, {output} and {step} are filled in."""
    timeout: float = Field(7200, gt=0)
    """Seconds after which that command fails."""
    external: bool = False
    """Only export the models, and leave them to `rollbook eval RUN --watch`."""


class Switch(Section):
    """A table that may also be given as true or false, or as the value of its first key."""

    enabled: bool = True
    """Whether this is on. Setting any other key turns it on."""

    @model_validator(mode="before")
    @classmethod
    def _from_scalar(cls, given: Any) -> Any:
        if isinstance(given, bool):
            return {"enabled": given}
        return given if isinstance(given, dict | Switch) else {list(cls.model_fields)[1]: given}


class TrackerConfig(Switch):
    project: str = "rollbook"
    """The project to log to."""
    entity: str | None = None
    """The team or workspace."""
    name: str | None = None
    """By default the run directory's name."""
    group: str | None = None
    """By default the run's id, which an evaluator in another process shares."""
    job_type: str = "train"
    """The kind of job."""
    notes: str | None = None
    """A description."""
    tags: Listed[str] = []
    """Labels."""
    mode: Literal["online", "offline"] | None = None
    """By default the client's own setting."""


class TensorBoardConfig(Switch):
    dir: Location | None = None
    """Where event files go. By default logs/tensorboard in the run directory."""


class TensorsConfig(Switch):
    modules: Listed[str] = []
    """Modules whose activations and gradients are dumped, by name or pattern, such as "model.layers.*.mlp"."""
    steps: Listed[int] = [1]
    """The steps at which they are."""
    verbose: bool = False
    """Print a line for each dump."""


class TrackConfig(Section):
    wandb: TrackerConfig = TrackerConfig(enabled=False)
    """Log to Weights & Biases: true, a project's name, or a table."""
    swanlab: TrackerConfig = TrackerConfig(enabled=False)
    """Log to SwanLab, with the same keys."""
    tensorboard: TensorBoardConfig = TensorBoardConfig(enabled=False)
    """Write TensorBoard event files: true, or a folder."""
    tensors: TensorsConfig = TensorsConfig(enabled=False)
    """Keep what `storage.dump` is given, in the run: true, a list of modules, or a table."""


class ClusterConfig(Section):
    address: Location | None = None
    """A Dask scheduler's address or scheduler file. By default the run starts a cluster of its own, on loopback."""
    workers: int = Field(1, ge=1)
    """Wait for this many workers on that scheduler before dividing them."""
    dashboard: bool | Annotated[int, Field(ge=0, le=65535)] = True
    """Whether that cluster serves Dask's dashboard, or its port. True is 8787 if that is free."""
    timeout: float = Field(30, gt=0)
    """Seconds to wait for the scheduler, for enough workers, or for a lost one's replacement."""
    heartbeat_timeout: float = Field(20, gt=0)
    """Seconds of silence after which a worker is given up for dead."""
    call_timeout: float = Field(7200, gt=0)
    """Seconds after which a worker that is alive, but has not finished a step or sampled a token, is taken to hang."""
    max_restarts: int = Field(10, ge=0)
    """How many failures the run outlives. With 0 it stops at the first."""
    rebalance: bool = False
    """Move devices between generating and training, by measured idle time. The two worker counts are then a start."""


class Config(Section):
    """Every setting of a run, by section. It is frozen. Make one with `load_config`."""

    run: RunConfig = RunConfig()
    model: ModelConfig
    teacher: TeacherConfig = TeacherConfig()
    data: DataConfig = DataConfig()
    reward: RewardConfig = RewardConfig()
    rollout: RolloutConfig = RolloutConfig()
    train: TrainConfig = TrainConfig()
    filter: FilterConfig = FilterConfig()
    replay: ReplayConfig = ReplayConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    eval: EvalConfig = EvalConfig()
    track: TrackConfig = TrackConfig()
    cluster: ClusterConfig = ClusterConfig()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.replay.sources or self.replay.query) and not self.replay.fraction:
            raise ValueError("replay.sources and replay.query do nothing while replay.fraction is 0")
        if self.eval.every and not (
            self.data.eval or self.data.demonstrations or self.eval.command or self.eval.external
        ):
            raise ValueError("eval.every needs data.eval or eval.command; eval.external=true only exports the models")
        if self.train.epochs and not self.data.demonstrations:
            raise ValueError("train.epochs counts passes over data.demonstrations; for prompts, set run.steps")
        if (weight := self.train.objective.teacher_weight) and self.train.objective.loss == "sft":
            raise ValueError(
                "a teacher scores what the student samples, so it needs data.train and another loss than sft"
            )
        if self.teacher.name and not weight and self.train.teacher_weight is None:
            raise ValueError(
                "teacher.name does nothing without train.algorithm=distill or train.teacher_weight. To go on without "
                "a teacher, set teacher.name=null"
            )
        if self.rollout.max_group_size and not 2 < self.rollout.group_size < self.rollout.max_group_size:
            raise ValueError("rollout.group_size is the mean size, so it must be over 2 and under max_group_size")
        if self.rollout.max_group_size and (weight or self.train.objective.advantage == "one"):
            raise ValueError("rollout.max_group_size is for comparing rewards within a group, with no teacher or sft")
        temperatures = (self.rollout.temperature, self.eval.temperature or 1)
        if self.rollout.engine == "vllm" and not all(0.01 <= temperature <= 2 for temperature in temperatures):
            raise ValueError("with vLLM, rollout.temperature and eval.temperature must be from 0.01 to 2")
        return self

    def replace(self, section: str, **values: Any) -> Self:
        """A copy with other `values` in one section. They are not checked."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})

    def needs(self, draws: bool, evaluates: bool) -> Needs:
        """The workers of a run that `draws` prompts for training, and whose driver `evaluates`."""
        rollout, counts = self.rollout, {TRAINER: self.train.workers}
        if evaluates and not self.eval.command:
            # A spare device is not worth setting aside for only the first model and the last.
            counts[EVALUATOR] = self.eval.workers if self.eval.every else self.eval.workers or 0
        if draws or EVALUATOR in counts:
            counts[EPISODES] = self.episode_workers
        if draws:
            counts[GENERATOR] = rollout.workers
            overlap = None if rollout.max_staleness is None else rollout.max_staleness > 0
            if self.is_taught:
                teacher = self.teacher
                is_apart = overlap or teacher.tensor_parallel not in (None, rollout.tensor_parallel)
                counts[TEACHER] = teacher.workers or 1 if is_apart else teacher.workers
            return Needs(counts, rollout.tensor_parallel, overlap, self.teacher.tensor_parallel, self.cluster.rebalance)
        if EVALUATOR in counts and not counts[EVALUATOR]:
            # Offline, an engine is wanted only to evaluate, and it may take turns with the trainer.
            counts |= {GENERATOR: 1, EVALUATOR: 0}
        return Needs(counts, rollout.tensor_parallel, overlap=False)

    def longest_row(self, context: int) -> int:
        """How many tokens a prompt and its replies may have. Only `context` limits what tools add to that."""
        turns = 1 if self.rollout.single_turn else self.rollout.max_turns
        sampled = 0 if self.fine_tunes else self.data.max_prompt_tokens + turns * self.rollout.max_new_tokens
        return min(context, max(sampled, self.data.max_demonstration_tokens if self.data.demonstrations else 0))

    @property
    def fine_tunes(self) -> bool:
        return bool(self.data.demonstrations) and not self.data.train

    @property
    def is_taught(self) -> bool:
        """Whether fresh rollouts get a teacher's logprobs. With a weight of 0 they are only stored."""
        return self.fresh_per_step > 0 and bool(self.teacher.name or self.train.objective.teacher_weight)

    @property
    def episode_workers(self) -> int | None:
        """Unless asked to, a single turn does not leave its generator: timing would decide who shares a batch."""
        given = self.rollout.episode_workers
        return 0 if given is None and self.rollout.single_turn else given

    @property
    def replayed_per_step(self) -> int:
        """A fraction between 0 and 1 keeps at least one fresh group and, where there is room, one replayed."""
        fraction, groups = self.replay.fraction, self.train.prompts_per_step
        return round(fraction * groups) if fraction in (0, 1) else min(max(1, round(fraction * groups)), groups - 1)

    @property
    def fresh_per_step(self) -> int:
        return 0 if self.fine_tunes else self.train.prompts_per_step - self.replayed_per_step

    @property
    def refill(self) -> bool:
        return self.train.algorithm == "dapo" if self.filter.refill is None else self.filter.refill

    @property
    def scoring(self) -> RewardConfig:
        """The reward section as it applies. dapo adds the soft length penalty."""
        functions, weights = self.reward.functions, self.reward.weights
        if self.train.algorithm == "dapo" and "length" not in functions:
            functions, weights = [*functions, "length"], weights and [*weights, 1.0]
        return self.reward.model_copy(update={"functions": functions, "weights": weights})

    @model_validator(mode="before")
    @classmethod
    def _with_dependent_defaults(cls, given: Any) -> Any:
        sections = [
            given.get(key, {}) if isinstance(given, dict) else None for key in ("data", "rollout", "reward", "train")
        ]
        if not all(isinstance(section, dict) for section in sections):
            return given
        data, rollout, reward, train = cast(list[dict[str, Any]], sections)
        only_teacher = train.get("teacher_weight", train.get("algorithm") == "distill") == 1
        # An environment gives its own rewards, and a teacher needs none unless there is something to evaluate.
        if rollout.get("env") or (only_teacher and not data.get("eval")):
            given = given | {"reward": {"functions": []} | reward}
        if data.get("demonstrations") and not data.get("train"):
            own = {"teacher_weight": 1} if train.get("algorithm") == "distill" else {}
            given = given | {"train": {"lr": 2e-5} | own | train | {"algorithm": "sft"}}
        return given


def known_keys(model: type[BaseModel] = Config, prefix: str = "") -> Iterator[str]:
    """Every section and key, with dots."""
    for name, field in model.model_fields.items():
        yield prefix + name
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from known_keys(kind, f"{prefix}{name}.")
