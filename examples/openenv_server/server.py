"""An OpenEnv server of a guessing game. Run it in an environment that has openenv, with a port if 8000 is taken."""

import random
import re
import sys

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_app


class Guess(Action):
    text: str


class Hint(Observation):
    text: str


class Game(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, top=9, **_):
        self.secret = random.Random(seed).randint(1, top)
        return Hint(text=f"My number is between 1 and {top}.")

    def step(self, action, **_):
        if not (number := re.search(r"[0-9]{1,9}", action.text)):
            return Hint(text="Answer with a number.", reward=-0.25)
        if int(number[0]) == self.secret:
            return Hint(text="Right.", reward=1, done=True)
        return Hint(text="Higher." if int(number[0]) < self.secret else "Lower.", reward=0)

    @property
    def state(self):
        return State()


if __name__ == "__main__":
    port = int(sys.argv[1]) if sys.argv[1:] else 8000
    uvicorn.run(create_app(Game, Guess, Hint, max_concurrent_envs=8), host="127.0.0.1", port=port, log_level="error")
