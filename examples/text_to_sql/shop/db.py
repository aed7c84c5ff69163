"""The database. A query can only read it, and is stopped if it takes too long."""

import sqlite3
import time
from contextlib import closing
from pathlib import Path

HERE = Path(__file__).parent
SCHEMA = (HERE / "schema.sql").read_text()
ROWS = (HERE / "rows.sql").read_text()
MAX_SECONDS = 0.25
MAX_ROWS = 1000
MAX_VALUE_BYTES = 10_000
READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE)


def run(query):
    """The first rows of `query`. Raises sqlite3.Error if it is invalid, would write, or is too slow."""
    with closing(sqlite3.connect(":memory:")) as db:
        db.executescript(SCHEMA + ROWS)
        deadline = time.monotonic() + MAX_SECONDS
        db.set_authorizer(lambda action, *_: sqlite3.SQLITE_OK if action in READING else sqlite3.SQLITE_DENY)
        db.set_progress_handler(lambda: time.monotonic() > deadline, 1000)
        db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)
        return db.execute(query).fetchmany(MAX_ROWS)
