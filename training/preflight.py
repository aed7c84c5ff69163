"""Everything about a run that can be read and checked before a cluster starts or a file is written."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from rollout.agents import command
from rollout.agents.config import AgentConfig
from rollout.agents.episodes import Episodes
from rollout.code import Code
from rollout.data.config import Source
from rollout.data.demonstrations import Demonstrations, has_completions, holds_conversations
from rollout.data.prompts import Prompts
from rollout.rewards import scorer
from storage.errors import InputError
from storage.events import Pins
from storage.history import History
from training.algorithms.advantages import load_advantage
from training.algorithms.presets import LOSS_NAMES
from training.config.keys import Config
from training.demonstrations import survey
from training.evaluation import harness
from training.extras import require
from training.inputs import Inputs
from training.monitoring import trackers
from training.pinning import pin, pin_teacher
from training.project import read_code

HOLDOUT = 0.05
_PROMPTS_TRIED = 2000


def read_inputs(
    config: Config,
    before: Pins | None = None,
    *,
    trains: bool = True,
    evaluates: bool = True,
    recorded: dict[str, str] | None = None,
    weights: bool = True,
) -> Inputs:
    """Read what `config` names, or raise InputError.

    The prompts and demonstrations for training are read if the run `trains` on new rows, and the held-out prompts if
    it `evaluates`. `before` holds what an earlier driver pinned. Files whose text is `recorded` are not read again.
    Without `weights`, the model's are not downloaded and need not be there.
    """
    data, rollout = config.data, config.rollout
    if (draws := trains and config.fresh_per_step > 0) and not data.train:
        raise InputError(
            "data.train is needed: a file of prompts. To train with none, set data.demonstrations or replay.fraction=1"
        )
    train_sources, shown = data.train if draws else [], data.demonstrations if trains else []
    eval_sources = dict(data.eval) if evaluates and not config.eval.command else {}
    code = read_code(config, [*train_sources, *shown, *eval_sources.values()], recorded or {})
    conversations = {
        name: eval_sources.pop(name)
        for name, source in list(eval_sources.items())
        if data.demonstrations and holds_conversations(source, data, code)
    }
    warnings = []
    if eval_sources and not _has_reward(config) and config.train.objective.teacher_weight:
        warnings, eval_sources = ["There is no reward, so data.eval is not evaluated: set reward.functions."], {}
    plays = bool(train_sources or eval_sources)
    if plays and not config.cluster.address:
        command.check(rollout.command)
    if evaluates:
        harness.check(config.eval)

    with _hinting(config, train_sources, code, warnings):
        prompts = Prompts(train_sources, data, code) if draws else None
        eval_sets = {name: Prompts([source], data, code, name) for name, source in eval_sources.items()}
        if plays:
            # To a student that only follows its teacher, the reward is a measure, of whichever prompts allow it.
            is_measure = (
                eval_sets and config.train.objective.teacher_weight == 1 and prompts and not prompts.has_answers
            )
            _check_rewards(config, code, filter(None, [None if is_measure else prompts, *eval_sets.values()]))
    demonstrations, held_out = _read_demonstrations(config, code, conversations) if shown else (None, {})
    _check_objective(config, code)
    _check_extras(config, samples=plays)

    template = read_template(data.chat_template)
    pins, chat = pin(
        "model.name", config.model.name, before, weights, template, data.chat_template_args, config.model.image_args
    )
    only_tools = AgentConfig(tools=rollout.tools if shown else [])
    inputs = Inputs(
        config=config,
        code=code,
        pins=pins.model_copy(update={"data": prompts.fingerprint if prompts else None}),
        chat_template=template,
        chat=chat,
        episodes=Episodes(rollout if plays else only_tools, chat, code),
        prompts=prompts,
        eval_sets=eval_sets,
        evaluates=evaluates and bool(eval_sets or config.eval.command),
        demonstrations=demonstrations,
        held_out=held_out,
        warnings=warnings,
    )
    if inputs.vision and chat.images.why_not:
        cause = "model.vision is set" if config.model.vision else "the data has images"
        advice = "" if config.model.vision else '. To train on its text alone, set data.image_column=""'
        raise InputError(f"{cause}, and {chat.images.why_not}{advice}")
    for key, found in inputs.prompt_sets.items():
        _check_some_fit(inputs, key, found)
    keys = {"data.demonstrations": demonstrations} if demonstrations else {}
    keys |= {f"data.eval.{name}": held_out[name][0] for name in conversations if shown}
    limit = data.max_demonstration_tokens
    return replace(
        inputs, surveys={key: survey(key, one, inputs.demonstration, chat, limit) for key, one in keys.items()}
    )


def with_teacher(inputs: Inputs, history: History | None, weights: bool) -> Inputs:
    """A run that has no rollouts left to sample does not look for its teacher."""
    config = inputs.config
    if not config.is_taught or (history and history.step >= config.run.steps):
        return inputs
    if not config.teacher.name:
        raise InputError("teacher.name is needed: the model to distil from, as a hub id, a folder or a run")
    before = next((start.teacher for start in reversed(history.starts) if start.teacher), None) if history else None
    return replace(
        inputs, teacher=pin_teacher(config.teacher.name, before, weights, inputs.chat, inputs.vision is not None)
    )


def _read_demonstrations(
    config: Config, code: Code, conversations: dict[str, Source]
) -> tuple[Demonstrations, dict[str, tuple[Demonstrations, Sequence[int]]]]:
    data = config.data
    holdout = HOLDOUT * (not conversations) if data.holdout is None else data.holdout
    found = Demonstrations(data.demonstrations, data, code, holdout=holdout)
    held_out: dict[str, tuple[Demonstrations, Sequence[int]]] = (
        {"holdout": (found, found.held_out)} if found.held_out else {}
    )
    for name, source in conversations.items():
        held_out[name] = (own := Demonstrations([source], data, code, name)), range(len(own))
    return found, held_out


@contextmanager
def _hinting(config: Config, sources: Sequence[Source], code: Code, warnings: list[str]) -> Iterator[None]:
    """If `sft` is given finished conversations as prompts, say so: before any refusal in the block, or as a warning."""
    is_sft = config.train.algorithm == "sft"
    hints = [
        f"{source.path} has completions, but as data.train only its prompts are used: sft then trains on the model's "
        f"own answers that pass. To train on the file's completions, give it as data.demonstrations={source.path}"
        for source in sources
        if is_sft and has_completions(source, config.data, code)
    ][:1]
    try:
        yield
    except InputError as error:
        raise InputError("\n".join([*hints, str(error)])) from None
    warnings += hints


def spread(prompts: Prompts, most: int) -> range:
    """The indexes of at `most` so many prompts, from all over the set."""
    return range(0, len(prompts), math.ceil(len(prompts) / most))


def read_template(given: str | None) -> str | None:
    if given is None or "{" in given:
        return given
    try:
        return Path(given).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"data.chat_template: {given} cannot be read as UTF-8 text: {error}") from None


def _has_reward(config: Config) -> bool:
    return bool(config.reward.functions or config.rollout.agent or config.rollout.command or config.rollout.env)


def _check_rewards(config: Config, code: Code, prompt_sets: Iterable[Prompts]) -> None:
    if not _has_reward(config) and config.train.objective.teacher_weight < 1:
        raise InputError("reward.functions is empty, and there is no environment or agent to give a reward")
    for prompts in prompt_sets:
        scorer.check(config.scoring, code, prompts.columns, prompts.has_answers)


def _check_objective(config: Config, code: Code) -> None:
    objective = config.train.objective
    if objective.loss not in LOSS_NAMES:
        code.load(objective.loss)
    load_advantage(objective.advantage, code)


def _check_extras(config: Config, samples: bool) -> None:
    if config.model.lora_rank:
        require("peft", "model.lora_rank", "lora")
    if samples and config.rollout.engine == "vllm" and not config.cluster.address:
        require("vllm", "rollout.engine=vllm", "vllm")
    trackers.check(config.track)


def _check_some_fit(inputs: Inputs, key: str, prompts: Prompts) -> None:
    """A prompt that the chat template refuses costs only itself, unless there is no other kind."""
    refusals = []
    for index in (tried := spread(prompts, _PROMPTS_TRIED)):
        try:
            if inputs.fits(prompts, index):
                return
            overlong = prompts[index]
        except InputError as error:
            refusals.append(error)
    if len(refusals) == len(tried):
        raise refusals[0]
    raise InputError(
        f"every prompt of {key} is too long: one has at least {inputs.episodes.prompt_tokens(overlong)} tokens, "
        f"data.max_prompt_tokens is {inputs.config.data.max_prompt_tokens} "
        f"and the context is {inputs.chat.context_length}"
        + ". model.image_args can give each image fewer tokens"
        * bool(overlong.images)
    )
