"""A task of two turns: ask a directory for the right person's card, then answer from it. The prompts are made here."""

import random
from typing import Any

from rollout import Prompt

CITIES = ("Paris", "London", "Rome", "Berlin", "Madrid", "Tokyo", "Cairo", "Oslo", "Vienna", "Dublin", "Boston", "Lima")
NAMES = ("Mia", "Tom", "Anna", "Ben", "Eva", "Sam", "Lily", "Max", "Jack", "Emma")
JOBS = ("cook", "doctor", "pilot", "teacher")


def _prompts(seed: int, count: int) -> list[dict[str, Any]]:
    chance, rows = random.Random(seed), []
    for _ in range(count):
        jobs = dict(zip(chance.sample(NAMES, 2), chance.sample(JOBS, 2), strict=True))
        cards = {name: dict(zip(("live", "work"), chance.sample(CITIES, 2), strict=True)) for name in jobs}
        person, verb = chance.choice(list(jobs)), chance.choice(("live", "work"))
        facts = " ".join(f"{name} is a {job}." for name, job in jobs.items())
        question = f"{facts} Where does the {jobs[person]} {verb}? Whose card do you need?"
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": "I need the card of"}]
        rows.append({"prompt": messages, "answer": cards[person][verb], "person": person, "verb": verb, "cards": cards})
    return rows


def training_questions() -> list[dict[str, Any]]:
    return _prompts(seed=0, count=512)


def held_out_questions() -> list[dict[str, Any]]:
    return _prompts(seed=1, count=96)


def demonstrations() -> list[dict[str, Any]]:
    """Episodes in which both answers are right, for other questions than those above."""
    rows = []
    for row in _prompts(seed=2, count=40):
        env, (question, asking) = Directory(), row["prompt"]
        env.reset(Prompt("", "", row["prompt"], row=row))
        card, answering = env.step(row["person"])[0] or []
        asking, answering = (
            begun | {"content": f"{begun['content']} {word}."}
            for begun, word in ((asking, row["person"]), (answering, row["answer"]))
        )
        rows.append({"messages": [question, asking, card, answering]})
    return rows


class Directory:
    """Half the reward is for asking for the right card, and half for reading the right city off it."""

    def reset(self, prompt: Prompt) -> None:
        self.row, self.asked = prompt.row, False

    def step(self, reply: str) -> tuple[list[dict[str, str]] | None, float, bool]:
        row = self.row
        if self.asked:
            return None, 0.5 * ([city for city in CITIES if city in reply] == [row["answer"]]), True
        if [name for name in NAMES if name in reply] != [row["person"]]:
            return None, 0.0, True
        self.asked, card = True, row["cards"][row["person"]]
        lines = sorted((city, f"{verb}s in {city}") for verb, city in card.items())
        shown = {"role": "user", "content": f"{row['person']} {lines[0][1]} and {lines[1][1]}."}
        return [shown, {"role": "assistant", "content": f"{row['person']} {row['verb']}s in"}], 0.5, False
