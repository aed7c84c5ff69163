"""The logprob and entropy at each sampled token of some rows, over a prefix tree or padded."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from rollout.model import attention
from rollout.model.causal_lm import CausalLM
from storage.images import Image
from training.trainer.heads import Head, Targets


@dataclass(frozen=True)
class Sequence:
    """A stored row as the trainer needs it."""

    token_ids: np.ndarray
    sampled: np.ndarray
    """The indexes of the tokens in the loss."""
    sampler_logprobs: np.ndarray
    """NaN if nothing sampled them."""
    temperature: float
    teacher_logprobs: np.ndarray | None = None
    images: tuple[Image, ...] = ()

    @property
    def inputs(self) -> np.ndarray:
        """Nothing is predicted from the last sampled token, or from what follows it."""
        return self.token_ids[: self.sampled[-1]]


def over_tree(lm: CausalLM, rows: list[Sequence], head: Head) -> tuple[Tensor, Tensor]:
    """Each distinct token is computed once."""
    forest = lm.forest([row.inputs for row in rows])
    finish = head(lm, targets_of(rows, forest.paths))
    return finish(attention.forest_states(lm, forest, attention.in_blocks(forest, lm.device)))


def over_padded_rows(lm: CausalLM, rows: list[Sequence], head: Head) -> tuple[Tensor, Tensor]:
    """With the model's own attention. Padding is on the right, where nothing sees it."""
    width = max(len(row.inputs) for row in rows)
    ids = np.stack([np.pad(row.inputs, (0, width - len(row.inputs))) for row in rows])
    finish = head(lm, targets_of(rows, list(np.arange(ids.size).reshape(ids.shape))))
    return finish(lm.row_states(ids).flatten(0, 1))


def targets_of(rows: list[Sequence], paths: list[np.ndarray]) -> Targets:
    """`paths` has, for each row, the number of each token's hidden state."""
    return Targets(
        np.concatenate([path[row.sampled - 1] for row, path in zip(rows, paths, strict=True)]),
        np.repeat([row.temperature for row in rows], [len(row.sampled) for row in rows]),
        np.concatenate([row.token_ids[row.sampled] for row in rows]),
    )
