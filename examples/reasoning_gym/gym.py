"""Any of reasoning-gym's generators, as data and as a reward."""

import ast
from functools import cache
from unittest import mock

import reasoning_gym
from reasoning_gym.utils import extract_answer

TASKS = {"chain_sum": {"max_terms": 2, "max_digits": 1}, "leg_counting": {"min_animals": 1, "max_animals": 2}}
"""Each generator's name, with its settings."""


def training():
    return rows(seed=0, size=256)


def held_out():
    # An entry's seed is the set's plus its index, so the two must be far apart.
    return rows(seed=10**6, size=16)


def rows(seed, size):
    for task in TASKS:
        for index in range(seed, seed + size):
            entry = generator(task)[index]
            right = [{"content": f"<answer>{entry['answer']}</answer>"}]
            if score(right, task, index) != generator(task).score_answer(entry["answer"], entry):
                raise ValueError(f"the scorer of {task} runs answers as Python, so leave that task out")
            begun = [{"role": "user", "content": entry["question"]}, {"role": "assistant", "content": "<answer>"}]
            yield {"prompt": begun, "answer": entry["answer"], "data_source": task, "index": index}


def score(messages, data_source, index):
    # The gym gives partial credit to any text that contains the answer, so it is shown only the marked one.
    said = extract_answer(messages[-1]["content"].partition("</")[0] + "</answer>")
    return judge(data_source, said, generator(data_source)[index]) if said else 0.0


@cache
def generator(task):
    return reasoning_gym.create_dataset(task, seed=0, **TASKS[task])


def judge(task, said, entry):
    """Several scorers pass the answer to eval(), some by way of SymPy. Here that can read a literal, and no more."""
    # The first call of a scorer may import modules, which needs the real functions.
    generator(task).score_answer(entry["answer"], entry)
    with mock.patch.multiple("builtins", eval=lambda text, *_: ast.literal_eval(text), exec=None):
        try:
            return generator(task).score_answer(said, entry)
        except Exception:  # Some raise on nonsense, which should cost the model its reward.
            return 0.0
