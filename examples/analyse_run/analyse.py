"""Print what a run learnt and what it still gets wrong: `python analyse.py RUN`."""

import json
import sys

import storage

run = storage.open_run(sys.argv[1])

print("Reward by step")
print(run.metrics()[["step", "reward_mean", "pass_rate", "length_mean"]].round(3).to_string(index=False))

# The ledger and the trajectories are Dask DataFrames, which read nothing until `compute`.
print("\nWhat became of the rollouts")
for fate, count in run.ledger().fate.value_counts().compute().items():
    print(f"{fate}: {count}")

print("\nThe hardest prompts, each with its worst answer")
for prompt in run.prompts().nsmallest(3, "reward_mean").itertuples():
    rollouts = run.trajectories(f"split == 'train' and prompt_id == '{prompt.prompt_id}'")
    worst = rollouts[["reward", "messages", "completion"]].compute().sort_values("reward").iloc[0]
    question = next(message["content"] for message in json.loads(worst.messages) if message["role"] == "user")
    print(f"mean reward {prompt.reward_mean:.2f}: {question!r}\n    {worst.completion!r}")
