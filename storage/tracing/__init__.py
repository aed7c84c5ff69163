"""`run.trace`: when a behaviour appeared, and what taught it."""

from storage.history import History
from storage.query import Query
from storage.rows import ROWS
from storage.tracing import behaviour, phrases
from storage.tracing.result import Trace


def trace(history: History, text: str | None) -> Trace:
    return phrases.rising(history) if text is None else behaviour.trace(history, Query(text, ROWS))
