"""Everything about a run that can be read and checked before a cluster starts or a file is written."""

import math
import os
from collections.abc import Iterable
from pathlib import Path

from rollout.agents import command
from rollout.agents.config import AgentConfig
from rollout.agents.episodes import Episodes
from rollout.chat.template import Chat
from rollout.code import Code
from rollout.data.prompts import Prompts
from rollout.model.source import check_model, starting_folder
from rollout.rewards import scorer
from storage.errors import InputError
from storage.events import Pins
from storage.models import has_weights, model_folder, weights_fingerprint
from training.algorithms.advantages import load_advantage
from training.algorithms.presets import LOSS_NAMES
from training.config.keys import Config
from training.evaluation import harness
from training.extras import require
from training.inputs import Inputs
from training.monitoring import trackers
from training.project import read_code

_PROMPTS_TRIED = 2000


def read_inputs(
    config: Config,
    before: Pins | None = None,
    *,
    draws: bool = True,
    evaluates: bool = True,
    recorded: dict[str, str] | None = None,
    weights: bool = True,
) -> Inputs:
    """Read what `config` names, or raise InputError.

    The training prompts are read if the run `draws` them, and the held-out ones if it `evaluates`. `before` holds what
    an earlier driver pinned. Files whose text is `recorded` are not read again. Without `weights`, the model's are
    not downloaded and need not be there.
    """
    data, rollout = config.data, config.rollout
    if draws and not data.train:
        raise InputError("data.train is needed: a file of prompts. To train with none, set replay.fraction=1")
    train_sources = data.train if draws else []
    eval_sources = data.eval if evaluates and not config.eval.command else {}
    sources = [*train_sources, *eval_sources.values()]
    code = read_code(config, sources, recorded or {})
    if sources and not config.cluster.address:
        command.check(rollout.command)
    if evaluates:
        harness.check(config.eval)

    prompts = Prompts(train_sources, data, code) if draws else None
    eval_sets = {name: Prompts([source], data, code, name) for name, source in eval_sources.items()}
    if sources:
        _check_rewards(config, code, filter(None, [prompts, *eval_sets.values()]))
    _check_objective(config, code)
    _check_extras(config, samples=bool(sources))

    name = config.model.name
    name = os.path.abspath(os.path.expanduser(name)) if Path(name).expanduser().is_dir() else name
    revision = before.revision if before and before.model == name else None
    revision = None if os.path.isdir(name) else model_folder(name, revision, weights).name
    folder = starting_folder(name, revision, weights)
    template = _read_template(data.chat_template)
    chat = Chat.load(str(folder), template, data.chat_template_args)
    if not before or before.model != name:
        check_model(name, folder, chat.tokenizer)
    pins = Pins(
        model=name,
        revision=revision,
        # Weights that are not at hand are taken to be those that were pinned.
        weights=before.weights if before and not has_weights(folder) else weights_fingerprint(folder),
        tokenizer=chat.fingerprint,
        data=prompts.fingerprint if prompts else None,
    )
    inputs = Inputs(
        config=config,
        code=code,
        pins=pins,
        chat_template=template,
        chat=chat,
        episodes=Episodes(rollout if sources else AgentConfig(), chat, code),
        prompts=prompts,
        eval_sets=eval_sets,
        evaluates=evaluates and bool(eval_sets or config.eval.command),
    )
    for key, found in inputs.prompt_sets.items():
        _check_some_fit(inputs, key, found)
    return inputs


def spread(prompts: Prompts, most: int) -> range:
    """The indexes of at `most` so many prompts, from all over the set."""
    return range(0, len(prompts), math.ceil(len(prompts) / most))


def _read_template(given: str | None) -> str | None:
    if given is None or "{" in given:
        return given
    try:
        return Path(given).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"data.chat_template: {given} cannot be read as UTF-8 text: {error}") from None


def _check_rewards(config: Config, code: Code, prompt_sets: Iterable[Prompts]) -> None:
    if not (config.reward.functions or config.rollout.agent or config.rollout.command or config.rollout.env):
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
    )
