"""The global random generators, from which users' code draws."""

import random

import numpy.random


def seed_globals(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
