"""What a run is given, once `training.preflight` has read and checked it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from rollout.agents.episodes import Episodes
from rollout.chat.template import Chat
from rollout.code import Code
from rollout.data.demonstrations import Demonstrations
from rollout.data.prompts import Prompts
from rollout.engines.config import Vision
from rollout.imitation import Rendering
from rollout.player import WorkerSetup
from rollout.records import Demonstration
from storage.dumps.recorder import IN_RUN
from storage.errors import InputError
from storage.events import Pins, Record
from storage.folder import Folder
from training.config.keys import Config
from training.demonstrations import DemonstrationSurvey
from training.provenance import origin


@dataclass(frozen=True)
class Inputs:
    """Owns a run's config and all that it names: the user's code, the model's identity, the tokenizer and prompts."""

    config: Config
    code: Code
    pins: Pins
    chat_template: str | None
    chat: Chat
    episodes: Episodes
    prompts: Prompts | None
    """None if the run draws no prompts for training."""
    eval_sets: dict[str, Prompts]
    evaluates: bool
    """Whether there is anything to evaluate with: held-out prompts, or a command."""
    demonstrations: Demonstrations | None = None
    held_out: dict[str, tuple[Demonstrations, Sequence[int]]] = field(default_factory=dict)
    """By data set, the conversations that only give a loss."""
    surveys: dict[str, DemonstrationSurvey] = field(default_factory=dict)
    """By the key that names the conversations."""
    teacher: Pins | None = None
    warnings: Sequence[str] = ()

    @property
    def vision(self) -> Vision | None:
        """What becomes of the vision tower, if the run is known to have images."""
        sets = [*self.prompt_sets.values(), self.demonstrations, *(found for found, _ in self.held_out.values())]
        return self.config.model.vision or ("frozen" if any(found and found.has_images for found in sets) else None)

    def demonstration(self, source: Demonstrations, index: int) -> Demonstration:
        """With the tools that an episode would be shown."""
        found = source[index]
        return replace(found, prompt=replace(found.prompt, tools=self.episodes.schemas(found.prompt)))

    def rendering(self, driver: str) -> Rendering:
        data, pins = self.config.data, self.pins
        arguments, for_images = (
            json.dumps(one, default=str) for one in (data.chat_template_args, self.config.model.image_args)
        )
        return Rendering(
            driver, pins.model, pins.revision, self.chat_template, arguments, data.max_demonstration_tokens, for_images
        )

    @property
    def prompt_sets(self) -> dict[str, Prompts]:
        """Every set of prompts, by the key that names it."""
        train = {"data.train": self.prompts} if self.prompts else {}
        return train | {f"data.eval.{name}": prompts for name, prompts in self.eval_sets.items()}

    def fits(self, prompts: Prompts, index: int) -> bool:
        """Whether a prompt is short enough to be played. If it cannot be rendered, an InputError names its row."""
        try:
            tokens = self.episodes.prompt_tokens(prompts[index])
        except InputError as error:
            raise InputError(f"{prompts.where(index)}: {error}") from None
        return tokens <= self.config.data.max_prompt_tokens and tokens < self.chat.context_length

    @property
    def longest_row(self) -> int:
        return self.config.longest_row(self.chat.context_length)

    def notes(self) -> list[str]:
        """What to tell the user about the prompts and the chat template."""
        sets = self.prompt_sets.values()
        about_rows = [note for prompts in sets for note in prompts.notes]
        about_rows += [note for key, found in self.surveys.items() for note in found.notes(key)]
        has_tools = any(one.has_tools for one in sets) or any(one.has_tools for one in self.surveys.values())
        return [*self.warnings, *self._about_demonstrations(), *about_rows, *self.episodes.notes(has_tools)]

    def _about_demonstrations(self) -> list[str]:
        if not (found := self.demonstrations):
            return []
        config = self.config
        epochs = f" for {config.train.epochs} epoch(s)" if config.train.epochs else ""
        what = "Fine-tuning on" if config.fine_tunes else "Beside its rollouts, each step imitates some of"
        held = f" Another {len(found.held_out):,} give the held-out loss." if found.held_out else ""
        return [f"{what} {found.epoch_size:,} conversations{epochs}.{held}"]

    def worker_setup(self, folder: Folder) -> WorkerSetup:
        """What the generators of the run in `folder` are built from."""
        config = self.config
        reply = max(config.rollout.max_new_tokens, config.eval.max_new_tokens or 0)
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
            vision=self.vision,
            image_args=config.model.image_args,
            longest=config.data.max_prompt_tokens + reply if config.rollout.single_turn else None,
        )

    def record(self, identity: Record) -> Record:
        """`identity`, a run's id and provenance, with this driver's settings and software."""
        found = origin(self.config.model_dump(mode="json"), self.code)
        prompts = self.prompts.fingerprint if self.prompts else None
        shown = self.demonstrations.fingerprint if self.demonstrations else None
        own = {"pins": self.pins, "prompts": prompts, "demonstrations": shown, "teacher": self.teacher}
        return identity.model_copy(update=dict(found) | own)
