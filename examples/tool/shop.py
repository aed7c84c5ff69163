"""Questions about prices that the model can answer only by calling a tool."""

import re

PRICES = {"lamp": 34, "chair": 89, "desk": 215, "mug": 7, "clock": 26, "rug": 140, "mirror": 58, "kettle": 41}


def price(item: str) -> int:
    """Look up a price in dollars.

    Args:
        item: The item's name.
    """
    if item not in PRICES:
        raise ValueError(f"the shop sells only: {', '.join(PRICES)}")  # The model reads this, and may try again.
    return PRICES[item]


def questions():
    # So small a model almost never calls a tool unprompted, so the prompt begins the call and the model finishes it.
    begun = {"role": "assistant", "content": '<tool_call>{"name": "price", "arguments": {"item":'}
    for item, dollars in PRICES.items():
        for question in (f"How much is the {item}?", f"What would one {item} cost me?"):
            yield {"prompt": [{"role": "user", "content": question}, begun], "answer": str(dollars)}


def score(messages, answer):
    """Half for looking up the right price, and half for then giving it."""
    looked_up = any(message["role"] == "tool" and message["content"] == answer for message in messages)
    # `completion` would include the tool's result, so look at the last reply alone.
    answered = re.findall(r"\d+", messages[-1]["content"])[:1] == [answer]
    return {"score": (looked_up + answered) / 2, "looked_up": looked_up}
