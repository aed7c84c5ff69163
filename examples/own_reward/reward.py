"""Score an order that the model wrote as JSON."""

import json
import re


def order(completion, item, quantity):
    """`item` and `quantity` are columns of the CSV file, so both are text."""
    found = re.search(r"\{.*?\}", completion, re.DOTALL)
    try:
        given = json.loads(found[0] if found else "")
    except ValueError:
        return {"score": 0.0, "is_json": False}
    right_item = str(given.get("item")).lower() in (item, f"{item}s")
    right_quantity = str(given.get("quantity")) == quantity
    # Partial credit lets a weak model's attempts differ, and it learns only from those differences.
    return {"score": 0.2 + 0.4 * right_item + 0.4 * right_quantity, "is_json": True}
