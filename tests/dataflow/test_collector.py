"""Freezing never keeps a closed member's objects alive."""

import gc
import sys
import weakref
from types import ModuleType

import pytest

from dataflow.collector import Freezer, collecting_rarely


class Model:
    """Only the collector can free it."""

    def __init__(self):
        self.itself = self


@pytest.fixture
def freezer():
    yield Freezer()
    gc.unfreeze()


def frozen(thing):
    return not any(each is thing for each in gc.get_objects())


def test_imports_stay_frozen_between_runs_and_models_are_freed(freezer, monkeypatch):
    freezer.borrowed, imported = False, Model()
    for number, imports in enumerate([True, False, False, True]):
        with freezer.building(alone=True):
            model = Model()
        # As a generator's building does, while a trainer's model is there already.
        with freezer.building(alone=False):
            if imports:
                monkeypatch.setitem(sys.modules, f"late_{number}", ModuleType("late"))
        assert frozen(imported)
        model = weakref.ref(model)
        freezer.collect()
        assert (model(), frozen(imported)) == (None, not imports)


def test_a_borrowed_process_is_left_with_nothing_frozen(freezer):
    users = Model()
    for _ in range(2):
        with freezer.building(alone=True):
            model = weakref.ref(Model())
        assert frozen(users)
        freezer.collect()
        assert (model(), frozen(users)) == (None, False)


def test_overlapping_blocks_put_the_threshold_back():
    usual, first, second = gc.get_threshold(), collecting_rarely(), collecting_rarely()
    first.__enter__(), second.__enter__()
    assert gc.get_threshold() > usual
    first.__exit__(None, None, None), second.__exit__(None, None, None)
    assert gc.get_threshold() == usual
