"""Questions about the database, each with a query that answers it."""

import random

from . import db

# A question, its query, and a query for the values that go in both.
KINDS = [
    ("How old is {}?", "age FROM customers WHERE name = '{}'", "name FROM customers"),
    ("Where does {} live?", "city FROM customers WHERE name = '{}'", "name FROM customers"),
    ("Who lives in {}?", "name FROM customers WHERE city = '{}'", "city FROM customers"),
    ("How many customers live in {}?", "COUNT(*) FROM customers WHERE city = '{}'", "city FROM customers"),
    ("Who is older than {}?", "name FROM customers WHERE age > {}", "age - 1 FROM customers"),
    ("What does the {} cost?", "price FROM products WHERE name = '{}'", "name FROM products"),
    ("What colour is the {}?", "colour FROM products WHERE name = '{}'", "name FROM products"),
    ("Which products are {}?", "name FROM products WHERE colour = '{}'", "colour FROM products"),
    ("Which products cost less than {}?", "name FROM products WHERE price < {}", "price + 1 FROM products"),
]
HELD_OUT = 18


def training():
    return _questions()[HELD_OUT:]


def held_out():
    return _questions()[:HELD_OUT]


def _questions():
    rows = [
        {"prompt": _messages(question.format(value)), "answer": f"SELECT {query.format(value)}"}
        for question, query, values in KINDS
        for (value,) in sorted(set(db.run(f"SELECT {values}")))
    ]
    random.Random(0).shuffle(rows)
    return rows


def _messages(question):
    """The reply is begun for the model, since a small one would otherwise chat."""
    return [
        {"role": "user", "content": f"{db.SCHEMA}\nWrite a SQL query that answers this question: {question}"},
        {"role": "assistant", "content": "```sql\nSELECT"},
    ]
