"""A set of prompts as the model would see them."""

from dataclasses import dataclass

from rollout.data.prompts import Prompts
from rollout.records import Prompt
from storage.errors import InputError
from training.inputs import Inputs
from training.preflight import spread

RENDERED = 500


@dataclass(frozen=True)
class Survey:
    count: int
    playable: list[Prompt]
    """Those of the prompts tried that a run would not skip."""
    longest: int
    """The most tokens among those."""
    example: str
    """The first of those, rendered."""
    warnings: list[str]


def survey(inputs: Inputs, prompts: Prompts) -> Survey:
    """Render prompts from all over the set."""
    tried, playable, refusals = spread(prompts, RENDERED), [], []
    for index in tried:
        try:
            playable += [prompts[index]] * inputs.fits(prompts, index)
        except InputError as error:
            refusals.append(error)
    warnings, of = [], f"of the {len(tried):,} prompts tried"
    if too_long := len(tried) - len(playable) - len(refusals):
        limit = min(inputs.config.data.max_prompt_tokens, inputs.chat.context_length - 1)
        warnings.append(f"{too_long:,} {of} have over {limit:,} tokens, and would be skipped.")
    if refusals:
        warnings.append(f"{len(refusals):,} {of} cannot be rendered, and would be skipped. The first is {refusals[0]}")
    longest = max(map(inputs.episodes.prompt_tokens, playable), default=0)
    example = inputs.chat.shown(inputs.episodes.render(playable[0])) if playable else ""
    return Survey(len(prompts), playable, longest, example, warnings)
