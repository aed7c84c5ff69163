"""Everything about a run that can be read and checked before a cluster starts or a file is written."""

import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from rollout.agents.episodes import Episodes
from rollout.chat.template import Chat
from rollout.code import Code
from rollout.data.prompts import Prompts
from rollout.records import Prompt
from rollout.rewards import scorer
from rollout.worker import WorkerSetup
from storage.dumps.recorder import IN_RUN
from storage.errors import InputError
from storage.events import Origin, Pins, Record
from storage.folder import Folder
from storage.models import model_folder
from training.algorithms.presets import ADVANTAGES, LOSSES
from training.config.credentials import redacted
from training.config.keys import Config
from training.evaluation import harness

PACKAGES = ("rollbook", "torch", "transformers", "tokenizers", "dask", "pyarrow", "zarr", "numpy", "vllm", "peft")
_PROMPTS_TRIED = 2000


@dataclass
class Inputs:
    config: Config
    code: Code
    pins: Pins
    chat_template: str | None
    chat: Chat
    episodes: Episodes
    prompts: Prompts | None
    eval_sets: dict[str, Prompts]
    evaluates: bool

    @classmethod
    def read(
        cls,
        config: Config,
        before: Pins | None = None,
        *,
        draws: bool = True,
        evaluates: bool = True,
        recorded: dict[str, str] | None = None,
    ) -> "Inputs":
        """Read the training prompts if it `draws` them, and the held-out ones if it `evaluates`.

        `before` holds what an earlier driver pinned. Files whose text is `recorded` are not read again.
        """
        data, rollout, objective = config.data, config.rollout, config.train.objective
        if draws and not data.train:
            raise InputError("data.train is needed: a file of prompts. To train with none, set replay.fraction=1")
        eval_sources = data.eval if evaluates and not config.eval.command else {}
        plays = draws or bool(eval_sources)
        specs = [source.path for source in (*data.train * draws, *eval_sources.values())]
        specs += [*config.reward.functions, rollout.agent or "", rollout.env or "", *rollout.tools] * plays
        specs, recorded = [*specs, objective.advantage, objective.loss], recorded or {}
        code = Code(recorded | Code.read(spec for spec in specs if spec.rpartition(":")[0] not in recorded).files)
        if evaluates:
            harness.check(config.eval)
        prompts = Prompts(data.train, data, code) if draws else None
        eval_sets = {name: Prompts([source], data, code, name) for name, source in eval_sources.items()}
        sets = {"data.train": prompts} if prompts else {}
        sets |= {f"data.eval.{name}": found for name, found in eval_sets.items()}
        if plays and not (config.reward.functions or rollout.agent or rollout.env):
            raise InputError("reward.functions is empty, and there is no environment or agent to give a reward")
        for found in sets.values():
            scorer.check(config.scoring, code, found.columns, found.has_answers)
        if objective.loss not in LOSSES:
            code.load(objective.loss)
        if config.model.lora_rank:
            require("peft", "model.lora_rank", "lora")
        if plays and rollout.engine == "vllm" and not config.cluster.address:
            require("vllm", "rollout.engine=vllm", "vllm")

        name = config.model.name
        name = os.path.abspath(os.path.expanduser(name)) if Path(name).expanduser().is_dir() else name
        folder = model_folder(name, before.revision if before and before.model == name else None)
        template = _template(data.chat_template)
        chat = Chat.load(str(folder), template, data.chat_template_args)
        pins = Pins(
            model=name,
            revision=None if os.path.isdir(name) else folder.name,
            weights=_fingerprint(folder),
            tokenizer=chat.fingerprint,
            data=prompts.fingerprint if prompts else None,
        )
        episodes = Episodes(rollout if plays else type(rollout)(), chat, code)
        evaluates = evaluates and bool(eval_sets or config.eval.command)
        inputs = cls(config, code, pins, template, chat, episodes, prompts, eval_sets, evaluates)
        inputs.advantage()
        for key, found in sets.items():
            spread = range(0, len(found), -(-len(found) // _PROMPTS_TRIED))
            if not any(inputs.fits(found[index]) for index in spread):
                raise InputError(
                    f"every prompt of {key} is too long: the first has {episodes.prompt_tokens(found[0])} tokens, "
                    f"data.max_prompt_tokens is {data.max_prompt_tokens} and the context is {chat.context_length}"
                )
        return inputs

    def fits(self, prompt: Prompt) -> bool:
        try:
            tokens = self.episodes.prompt_tokens(prompt)
        except InputError as error:
            raise InputError(f"{prompt.dataset}, at the prompt {prompt.messages!r:.200}: {error}") from None
        return tokens <= self.config.data.max_prompt_tokens and tokens < self.chat.context_length

    def advantage(self) -> Callable[[Sequence[float]], Sequence[float]]:
        name = self.config.train.objective.advantage
        return ADVANTAGES.get(name) or self.code.load(name)

    def worker_setup(self, folder: Folder) -> WorkerSetup:
        config = self.config
        return WorkerSetup(
            model=self.pins.model,
            revision=self.pins.revision,
            dtype=config.model.dtype,
            lora_rank=config.model.lora_rank,
            chat_template=self.chat_template,
            chat_template_args=config.data.chat_template_args,
            engine=config.rollout,
            agent=config.rollout,
            reward=config.scoring,
            code=self.code,
            seed=config.run.seed,
            max_new_tokens=config.rollout.max_new_tokens,
            steps=config.run.steps,
            dumps=f"{folder.url}/{IN_RUN}" if config.track.tensors.enabled else None,
            verbose_dumps=config.track.tensors.verbose,
        )

    def record(self, identity: Record) -> Record:
        """`identity`, a run's id and provenance, with this driver's settings and software."""
        found = origin(self.config.model_dump(mode="json"), self.code)
        return identity.model_copy(update=dict(found) | {"pins": self.pins})

    def check_resume(self, before: Record, url: str) -> None:
        """Refuse whatever would change the meaning of the rows and checkpoints that are already there."""
        if before.command not in ("train", "reproduce") or before.pins is None:
            raise InputError(f"{url} was made by `rollbook {before.command}`, so it cannot be trained on: replay it")
        old, new, config = before.pins, self.pins, self.config
        rank, seed = before.config["model"]["lora_rank"], before.config["run"]["seed"]
        changes = {
            f"model.name: its model was {old.model}, and {new.model} has other weights": old.weights != new.weights,
            f"model.name: the tokenizer of {new.model} is not the one it began with": old.tokenizer != new.tokenizer,
            f"model.lora_rank was {rank}": rank != config.model.lora_rank,
            f"run.seed was {seed}": seed != config.run.seed,
            "data.train holds other prompts than it began with": new.data is not None and old.data != new.data,
        }
        if found := [message for message, differs in changes.items() if differs]:
            raise InputError(f"{url} cannot be resumed with these settings: {'; '.join(found)}. Choose another run.dir")


def origin(config: dict[str, object], code: Code) -> Origin:
    packages = {}
    for name in PACKAGES:
        try:
            packages[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    commit, changes = _git("rev-parse", "HEAD"), _git("status", "--porcelain", "--untracked-files=no")
    dirty = None if commit is None or changes is None else bool(changes)
    return Origin(
        config=redacted(config),
        code=code.files,
        packages=packages,
        working_directory=os.getcwd(),
        git_commit=commit,
        git_dirty=dirty,
    )


def recorded_code(stored: Origin, overrides: Sequence[str]) -> dict[str, str]:
    """A run's own copies of the user's files, but for those that `overrides` name, which are read afresh."""
    return {path: text for path, text in stored.code.items() if path not in " ".join(overrides)}


def new_directory(label: str) -> str:
    return f"runs/{label}-{time.strftime('%Y%m%d-%H%M%S')}"


def require(module: str, wanted_by: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise InputError(
            f"{wanted_by} needs {module}, which is not installed: install Rollbook with the [{extra}] extra"
        )


def _git(*arguments: str) -> str | None:
    try:
        done = subprocess.run(["git", *arguments], capture_output=True, timeout=10, check=True, errors="replace")
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.strip()


def _template(given: str | None) -> str | None:
    if given is None or "{" in given:
        return given
    try:
        return Path(given).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"data.chat_template: {given} cannot be read as UTF-8 text: {error}") from None


def _fingerprint(folder: Path) -> str:
    """A hash of 1,024 evenly spaced kilobytes of each weights file. Reading all of a large model would take minutes."""
    digest = hashlib.sha256()
    for path in sorted(folder.glob("model*.safetensors")):
        size = path.stat().st_size
        with path.open("rb", buffering=0) as stream:
            for start in range(0, size, max(1024, size // 1024)):
                digest.update(os.pread(stream.fileno(), 1024, start))
    return digest.hexdigest()[:32]
