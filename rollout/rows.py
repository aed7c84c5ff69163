"""Episodes as rows of the trajectories table."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import compress, dropwhile, pairwise, takewhile
from typing import Any

from rollout.chat import reasoning
from rollout.images import ids
from rollout.records import Prompt, Rollout, Sampling, Score, Segment
from rollout.rewards.scorer import Sample
from rollout.text import common_length, encodable
from storage.groups import group_id


@dataclass
class PlayedEpisode:
    """An episode that has ended, with all that its rows record. Its score is filled in once its group is scored."""

    prompt: Prompt
    sample: int
    sampling: Sampling
    rollout: Rollout
    score: Score
    started: float
    generate_seconds: float
    score_seconds: float = 0.0


def sample_of(prompt: Prompt, segments: Sequence[Segment], reward: float | None) -> Sample:
    """What reward functions see of an episode: all its segments. `reward` is its environment's or its agent's."""
    last, texts = segments[-1], [segments[0].completion]
    for earlier, later in pairwise(segments):
        texts += [*_between(earlier, later), later.completion]
    sampled = [token for one in segments for token in compress(one.token_ids, one.loss_mask)]
    reply = last.messages[-1]["content"]
    is_cut_in_thought = last.finish_reason == "length" and reasoning.is_only_thought(
        reasoning.opening((last.prompt + last.completion).removesuffix(reply)) + reply
    )
    return Sample(prompt, "\n".join(texts), sampled, last.messages, last.finish_reason, reward, is_cut_in_thought)


def _between(earlier: Segment, later: Segment) -> list[str]:
    """What the model was told after one segment's last reply and before the next one's first."""
    shared = common_length(earlier.messages, later.messages)
    new = dropwhile(lambda message: message["role"] in ("system", "assistant"), later.messages[shared:])
    told = (message.get("content") for message in takewhile(lambda message: message["role"] != "assistant", new))
    return [text for text in told if isinstance(text, str)]


def score_columns(score: Score, pass_threshold: float) -> dict[str, Any]:
    passed = None if score.reward is None else score.reward >= pass_threshold
    return {"reward": score.reward, "passed": passed, "components": score.components, "error": score.error}


def to_rows(
    episode: PlayedEpisode, prefix: str, columns: dict[str, Any], pass_threshold: float
) -> list[dict[str, Any]]:
    """One row for each segment. `columns` holds the run, split, epoch and position."""
    prompt, sampling, group = episode.prompt, episode.sampling, group_id(prefix, columns["position"])
    shared = columns | score_columns(episode.score, pass_threshold)
    shared |= {
        "group_id": group,
        "episode_id": f"{group}-{episode.sample}",
        "sample": episode.sample,
        **prompt_columns(prompt),
        "error": episode.rollout.error or episode.score.error,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "max_new_tokens": sampling.max_new_tokens,
        "seed": sampling.seed,
        "started_at": datetime.fromtimestamp(episode.started, UTC),
        "generate_seconds": episode.generate_seconds,
        "score_seconds": episode.score_seconds,
    }
    return [shared | segment_columns(shared["episode_id"], n, one) for n, one in enumerate(episode.rollout.segments)]


def prompt_columns(prompt: Prompt) -> dict[str, Any]:
    task = {"messages": prompt.messages, "answer": prompt.answer, "is_text": prompt.is_text}
    return {
        "prompt_id": prompt.id,
        "dataset": prompt.dataset,
        "answer": _answer(prompt.answer),
        "row": _json(prompt.row),
        "task": _json(task),
    }


def segment_columns(episode_id: str, number: int, segment: Segment) -> dict[str, Any]:
    mask, versions = segment.loss_mask, [version for version in segment.versions if version >= 0]
    return {
        "trajectory_id": f"{episode_id}-{number}",
        "segment": number,
        "segment_reason": segment.reason,
        "prompt": segment.prompt,
        "completion": segment.completion,
        "messages": _json(segment.messages),
        "tools": _json(segment.tools) if segment.tools else None,
        "finish_reason": segment.finish_reason,
        "min_version": min(versions, default=None),
        "max_version": max(versions, default=None),
        "prompt_tokens": mask.index(True) if versions else len(mask),
        "completion_tokens": len(versions),
        **ids.to_columns(segment.token_ids, segment.image_token),
        "loss_mask": mask,
        "logprobs": segment.logprobs,
        "versions": segment.versions,
    }


def _answer(answer: Any) -> str | None:
    return None if answer is None else encodable(answer) if isinstance(answer, str) else _json(answer)


def _json(value: Any) -> str:
    return encodable(json.dumps(value, ensure_ascii=False))
