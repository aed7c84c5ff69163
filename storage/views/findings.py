"""What an expert would look for in a run, in plain words."""

import math
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from storage.split import work_of
from storage.views.collapse import collapse
from storage.views.overview import Overview, Series, clip, mean, score_label

SOLVED = 0.7
"""From this pass rate on, equal rewards and low entropy are what success looks like."""


class Finding(NamedTuple):
    """Something about a run that its owner should know, and what to do about it."""

    title: str
    text: str
    warning: bool = True
    command: str = ""
    """What to type next. It is shown by itself, so that it can be copied."""


def findings(run: Overview) -> list[Finding]:
    """They describe the run as it is now, so a fault that it has outgrown is not among them."""
    # Equal rewards, endless answers and low entropy are what a collapse looks like, and their usual advice is no help.
    state = list(collapsed(run)) or [*_signal(run), *_answers(run), *_entropy(run)]
    found = [*_driver(run), *state, *_gap(run), *_overfitting(run), *_idleness(run), *_split(run)]
    return sorted(found, key=lambda finding: not finding.warning)


def collapsed(run: Overview) -> Iterator[Finding]:
    if not (fall := collapse(run)):
        return
    version = run.version_of(fall.last_good_step)
    text = (
        f"Training reward fell from {fall.before:.3f} to {fall.after:.3f}, and has not come back. The last good "
        f"rollouts are those of step {fall.last_good_step}, which version {version} sampled."
    )
    if not run.history.record.trains:
        yield Finding(f"Collapsed after step {version}", text)
        return
    lower = [f"train.lr={lr / 4:.2g}"] if (lr := run.setting("train", "lr")) else []
    command = shlex.join(["rollbook", "fork", run.path, "--step", str(version), "--out", f"{run.path}-fork", *lower])
    yield Finding(f"Collapsed after step {version}", f"{text} To go on from there, with a lower rate:", command=command)


def _window(run: Overview) -> int:
    return min(50, max(3, run.step // 5))


def _after(run: Overview, series: Series, start: int) -> float:
    return mean([series[step] for step in range(start + 1, start + _window(run) + 1) if step in series])


def _now(run: Overview, name: str) -> float:
    return _after(run, run.metrics[name], run.step - _window(run))


def _driver(run: Overview) -> Iterator[Finding]:
    if why := run.gone():
        command = run.history.resume_command() * (run.history.record.command in ("train", "fork"))
        text = f"The run has not ended, but {why}.{' To go on:' * bool(command)}"
        yield Finding("The driver seems to be gone", text, command=command)


def _signal(run: Overview) -> Iterator[Finding]:
    share, passed = _now(run, "no_signal_fraction"), _now(run, "pass_rate")
    if not share > 0.5:
        return
    fact = (
        f"In {share:.0%} of recent groups all rewards are equal, so they teach nothing; {passed:.0%} of answers pass."
    )
    if passed >= SOLVED and passed > mean(list(run.metrics["pass_rate"].values())[:3]) + 0.1:
        yield Finding("The model has learnt most prompts", f"{fact} Give it harder prompts.", warning=False)
        return
    advice = "Check that the reward tells answers apart, then try easier prompts or a larger rollout.group_size."
    if passed >= SOLVED:
        advice = "The prompts are too easy: use harder ones, or set filter.retire_above."
    yield Finding("Most groups have no signal", f"{fact} {advice}")


def _answers(run: Overview) -> Iterator[Finding]:
    if (share := _now(run, "truncated_fraction")) > 0.25:
        text = f"{share:.0%} of recent answers reach the length limit and are scored unfinished."
        yield Finding("Answers are cut off", f"{text} Raise rollout.max_new_tokens, or reward stopping.")
    needs_reward = run.metrics["reward_mean"] or not run.metrics["teacher_kl"]
    if needs_reward and (share := _now(run, "unscored") / (_now(run, "episodes") or math.nan)) > 0.1:
        text = f"{share:.0%} of recent episodes have no reward and are not trained on."
        yield Finding("Episodes go unscored", f"{text} For the errors: rollbook show RUN --query 'reward is None'")


def _entropy(run: Overview) -> Iterator[Finding]:
    # A step without signal measures no entropy, and a collapsed run has only such steps: take the last that did.
    values, window = list(run.metrics["entropy"].values()), _window(run)
    first, last = mean(values[:window]), mean(values[window:][-window:])
    if last < min(first / 4, 0.5) and not _now(run, "pass_rate") >= SOLVED:
        text = f"It fell from {first:.2f} to {last:.2f} with the task unsolved, so the model has stopped exploring."
        yield Finding(
            "Entropy has collapsed", f"{text} Lower train.lr, or raise train.clip_high or train.entropy_bonus."
        )


def _gap(run: Overview) -> Iterator[Finding]:
    title, metrics = "Sampler and trainer disagree", run.metrics
    exact = [
        gap
        for step, gap in metrics["logprob_gap"].items()
        if metrics["staleness_max"].get(step) == 0 and not metrics["groups_replayed"].get(step)
    ]
    # bfloat16 alone gives about 0.01. With top-p the two differ by design.
    if (gap := mean(exact[-_window(run) :])) > 0.05 and run.setting("rollout", "top_p") in (None, 1):
        text = f"On the same weights, their logprobs differ by {gap:.2f} a token, which is more than rounding explains."
        yield Finding(title, f"{text} Check model.dtype and the engine, and colour a trajectory by gap.")
    elif (gap := _now(run, "logprob_gap")) > 0.3:
        text = f"Their logprobs differ by {gap:.2f} a token, so training is far off policy."
        yield Finding(
            title, f"{text} Lower rollout.max_staleness, replay.fraction or train.lr, or raise rollout.top_p."
        )


def _overfitting(run: Overview) -> Iterator[Finding]:
    rewards, falls = run.metrics["reward_mean"], []
    for dataset in run.evals:
        for name, (values, errors) in run.scores(dataset).items():
            peak, last = max(values, key=values.__getitem__), max(values)
            noise = 2 * math.hypot(errors.get(peak, 0), errors.get(last, 0)) or 0.05 * abs(values[peak])
            before, after = (_after(run, rewards, max(0, step - _window(run))) for step in (peak, last))
            if values[peak] - values[last] > noise and after > before:
                falls.append(
                    f"From step {peak} to {last}, training reward rose from {before:.3f} to {after:.3f} while "
                    f"{score_label(name)} on {clip(dataset, 60)} fell from {values[peak]:.3f} to {values[last]:.3f}."
                )
    if falls:
        advice = "The model may be overfitting, forgetting or gaming the reward: read its newest answers."
        yield Finding("Evaluation falls while reward rises", f"{falls[0]} {advice}")


def _idleness(run: Overview) -> Iterator[Finding]:
    # In a synchronous run the two take turns by design. In any run, the first step waits for all of its rollouts.
    ahead, seconds = run.setting("rollout", "max_staleness"), run.metrics["seconds"]
    if not ahead or run.step < 5 + ahead:
        return
    # For the last steps of a run there is nothing left to generate.
    start = run.step - ahead - _window(run)
    trainer, generators, scoring = (
        _after(run, run.metrics[name], start) / (_after(run, seconds, start) or math.nan)
        for name in ("generate_seconds", "generators_idle_seconds", "score_seconds")
    )
    if trainer > 0.5:
        advice = "Give more devices to rollout.workers."
        if scoring > 0.5:
            names = ", ".join(clip(name, 80) for name in run.setting("reward", "functions") or ())
            advice = (
                f"The reward ({names}) takes {_after(run, run.metrics['score_seconds'], start):.1f} s for a group. "
                "Make it faster, or raise reward.max_concurrent and rollout.max_staleness."
            )
        elif generators > 0.5:
            advice = "The generators wait too, for slow tools or stragglers: raise rollout.max_staleness."
        yield Finding("The trainer is idle", f"It waits for rollouts {trainer:.0%} of the time. {advice}")
    elif generators > 0.5:
        text = f"They have nothing to do {generators:.0%} of the time."
        yield Finding("The generators are idle", f"{text} Move devices from rollout.workers to train.workers.")


def _split(run: Overview) -> Iterator[Finding]:
    ahead, outcomes = run.setting("rollout", "max_staleness"), run.history.outcomes
    if not ahead or run.step < 5 + ahead or run.setting("cluster", "rebalance"):
        return
    steps = range(run.step - ahead - _window(run) + 1, run.step - ahead + 1)
    work, last = work_of(outcomes[step] for step in steps if step in outcomes), run.history.last_execution()
    if not (work and last and (generators := int(run.metrics["generators"].get(run.step, 0)))):
        return
    # The work is a generator's, which may span several devices.
    width = run.setting("rollout", "tensor_parallel") or 1
    work, devices = work._replace(generating=work.generating * width), last.ranks + generators * width
    ranks = work.best_ranks(devices, range(devices - width, 0, -width))
    if (gain := work.seconds(last.ranks, devices - last.ranks) / work.seconds(ranks, devices - ranks)) > 1.1:
        text = (
            f"With train.workers={ranks} and rollout.workers={(devices - ranks) // width}, steps should be up to "
            f"{gain:.1f} times as fast.{' cluster.rebalance=true moves the devices for you.' * (width == 1)}"
        )
        yield Finding("Another split would be faster", text, warning=False)
