"""`rollbook check`: everything that can be known about a run without training."""

import asyncio
from dataclasses import dataclass, field
from pathlib import Path

from rollout.model.source import starting_folder
from storage.errors import InputError
from storage.lineage import resolve
from storage.models import has_weights
from training.checking.prompts import Survey, survey
from training.checking.rewards import RewardTrial, try_rewards
from training.config.keys import Config
from training.demonstrations import DemonstrationSurvey
from training.driver import prepare
from training.inputs import Inputs
from training.sizing.estimate import Estimate, Workload, estimate
from training.sizing.hardware import Hardware
from training.sizing.remedies import remedies
from training.sizing.shape import shape_of


@dataclass
class Findings:
    """What was found out. Bad input leaves out only the parts that depend on it."""

    config: Config
    hardware: Hardware
    refusals: list[str] = field(default_factory=list)
    """What `rollbook train` would refuse."""
    notes: list[str] = field(default_factory=list)
    prompts: dict[str, Survey] = field(default_factory=dict)
    rewards: dict[str, RewardTrial] = field(default_factory=dict)
    """These two go by the key of their data."""
    demonstrations: dict[str, DemonstrationSurvey] = field(default_factory=dict)
    parameters: int | None = None
    memory: Estimate | None = None
    remedies: list[list[str]] = field(default_factory=list)

    @property
    def problems(self) -> list[str]:
        """Why the run will not work."""
        rewards = [f"{key}: {trial.problem}" for key, trial in self.rewards.items() if trial.problem]
        return self.refusals + rewards + (self.memory.shortfalls if self.memory else [])

    @property
    def warnings(self) -> list[str]:
        trials: list[tuple[str, Survey | RewardTrial]] = [*self.prompts.items(), *self.rewards.items()]
        return [f"{key}: {warning}" for key, trial in trials for warning in trial.warnings]


def check(config: Config, hardware: Hardware) -> Findings:
    """This starts no cluster, reads no weights and writes nothing to the run directory."""
    findings, inputs = Findings(config, hardware), None
    try:
        inputs = prepare(config, weights=False).inputs
    except InputError as error:
        findings.refusals.append(str(error))
    else:
        _try_inputs(findings, inputs)
    try:
        _size(findings, inputs)
    except InputError as error:
        findings.refusals += [str(error)] * (str(error) not in findings.refusals)
        if findings.parameters is None and not Path(config.model.name).expanduser().is_dir():
            findings.notes.append("To check without the hub, set model.name to a folder with the model's config.json.")
    return findings


def _try_inputs(findings: Findings, inputs: Inputs) -> None:
    findings.notes += inputs.notes()
    findings.demonstrations = inputs.surveys
    findings.prompts = {key: survey(inputs, prompts) for key, prompts in inputs.prompt_sets.items()}
    playable = {key: found.playable for key, found in findings.prompts.items()}
    findings.rewards = asyncio.run(try_rewards(inputs, playable))


def _size(findings: Findings, inputs: Inputs | None) -> None:
    """This needs only the model's config.json, so it is worth trying even if the inputs were refused."""
    config, hardware = findings.config, findings.hardware
    name, revision = (inputs.pins.model, inputs.pins.revision) if inputs else resolve(config.model.name)[:2]
    shape = shape_of(folder := starting_folder(name, revision, weights=False))
    if inputs and inputs.surveys and all(found.tried == found.count for found in inputs.surveys.values()):
        config = config.replace("data", max_demonstration_tokens=max(one.longest for one in inputs.surveys.values()))
    if inputs and not inputs.eval_sets:
        config = config.replace("data", eval={})
    teacher = inputs.teacher if inputs else None
    if folder == Path(name).expanduser() and not has_weights(folder):
        findings.notes.append(f"{name} has no weights. Training will need them.")
    findings.parameters = shape.parameters
    workload = Workload(
        folder,
        inputs.chat.context_length if inputs else shape.context,
        prompt_tokens=max((found.longest for found in findings.prompts.values()), default=None),
        eval_prompts=sum(found.count for key, found in findings.prompts.items() if key != "data.train"),
        teacher=starting_folder(teacher.model, teacher.revision, weights=False) if teacher else None,
    )
    findings.memory = estimate(config, workload, hardware)
    if not findings.memory.fits:
        findings.remedies = remedies(config, workload, hardware)
