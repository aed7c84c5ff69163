"""All that training adds: some questions, a call of the agent, and a reward."""

import random

from agent import ask
from openai import AsyncOpenAI

CITIES = ("Paris", "London", "Rome", "Berlin", "Madrid", "Tokyo", "Cairo", "Oslo", "Vienna", "Dublin", "Boston", "Lima")
NAMES = ("Mia", "Tom", "Anna", "Ben", "Eva", "Sam", "Lily", "Max", "Jack", "Emma")
NEWS = (
    "{old} has left, and {new} has taken over.",
    "{old} handed the project to {new}.",
    "{old} was replaced by {new}.",
    "The project went from {old} to {new}.",
    "{new} has taken over from {old}.",
    "{new} runs the project now that {old} has retired.",
)


def questions(seed=0, count=256):
    chance = random.Random(seed)
    for _ in range(count):
        (old, new), (there, here) = chance.sample(NAMES, 2), chance.sample(CITIES, 2)
        question = chance.choice(NEWS).format(old=old, new=new) + " Where do I send the report?"
        yield {"prompt": question, "answer": here, "offices": {old: there, new: here}}


def held_out():
    seen = {row["prompt"] for row in questions()}
    return [row for row in questions(seed=1, count=128) if row["prompt"] not in seen][:64]


async def play(prompt, endpoint):
    async with AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
        said = await ask(prompt.messages[-1]["content"], prompt.row["offices"], client)
    return float([city for city in CITIES if city in said] == [prompt.answer])


def lookup(messages, answer):
    """Half for looking somebody up, and half if that is the right person."""
    found = [message["content"] for message in messages if message["role"] == "tool"][-1]
    return ("works in" in found) / 2 + (answer in found) / 2
