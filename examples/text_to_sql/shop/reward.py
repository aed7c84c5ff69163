"""A query is right if it gives the same rows as the answer's, however it is written."""

import re
import sqlite3
from collections import Counter

from shop.db import run


def same_rows(completion, answer):
    """1 for the right rows, 0.1 for a query that runs, and otherwise 0. `completion` goes on from SELECT."""
    query = "SELECT" + re.split(r";|```", completion)[0]
    try:
        rows = run(query)
    except (sqlite3.Error, ValueError):
        return {"score": 0.0, "runs": False}
    return {"score": 1.0 if Counter(rows) == Counter(run(answer)) else 0.1, "runs": True}
