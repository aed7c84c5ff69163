"""The model writes a query, hears what was wrong with it, and may try again."""

import re
import sqlite3
from collections import Counter

TABLE = "CREATE TABLE staff (name TEXT, city TEXT, age INTEGER)"
STAFF = [("Mia", "Oslo", 34), ("Tom", "Lima", 51), ("Ana", "Oslo", 28), ("Ben", "Rome", 45), ("Eva", "Lima", 39)]
TRIES = 2


def questions():
    wanted = {"the number of staff": "SELECT COUNT(*) FROM staff", "the highest age": "SELECT MAX(age) FROM staff"}
    for name, city, age in STAFF:
        wanted[f"the age of {name}"] = f"SELECT age FROM staff WHERE name = '{name}'"
        wanted[f"the names of the staff in {city}"] = f"SELECT name FROM staff WHERE city = '{city}'"
        wanted[f"the names of the staff under {age + 1}"] = f"SELECT name FROM staff WHERE age < {age + 1}"
    return [{"prompt": f"Write a SQL query for {what}.", "answer": query} for what, query in wanted.items()]


class Database:
    """Rollbook makes one for each episode, and calls its methods on one thread, as SQLite needs."""

    def __init__(self):
        self.db = sqlite3.connect(":memory:")
        self.db.execute(TABLE)
        self.db.executemany("INSERT INTO staff VALUES (?, ?, ?)", STAFF)
        self.db.set_progress_handler(lambda: True, 100_000)  # Ends a query that would run for ever.
        self.tries = 0

    def reset(self, prompt):
        self.expected = Counter(self.db.execute(prompt.answer))
        return f"The table is: {TABLE}"

    def step(self, reply):
        """Returns what the model hears next, this turn's reward, and whether the episode is over."""
        self.tries += 1
        done = self.tries == TRIES
        query = re.search(r"SELECT\b[^;`]*", reply)
        if not query:
            return "Reply with a SELECT query.", -0.2, done
        try:
            rows = self.db.execute(query[0]).fetchall()
        except sqlite3.Error as error:
            return f"That failed: {error}. Try again.", -0.1, done
        if Counter(rows) == self.expected:
            return None, 1.0, True
        return f"That gives {rows[:3]}, which is wrong. Try again.", 0.0, done

    def close(self):
        self.db.close()
