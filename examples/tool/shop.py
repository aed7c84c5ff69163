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
    # So small a model almost never makes a call by itself. The prompt shows it one, and begins the next for it.
    begun = '<tool_call>{"name": "price", "arguments": {"item": "'
    shown = [
        {"role": "user", "content": "How much is the pen?"},
        {"role": "assistant", "content": begun + 'pen"}}</tool_call>'},
        {"role": "tool", "name": "price", "content": "3"},
        {"role": "assistant", "content": "It costs $3."},
    ]
    for item, dollars in PRICES.items():
        for question in (f"How much is the {item}?", f"What would one {item} cost me?"):
            asked = [{"role": "user", "content": question}, {"role": "assistant", "content": begun}]
            yield {"prompt": shown + asked, "answer": str(dollars)}


def score(messages, answer):
    """Half for looking up the right price, and half for then giving it."""
    looked_up = any(message["role"] == "tool" and message["content"] == answer for message in messages)
    # `completion` would include the tool's result, so look at the last reply alone.
    answered = re.findall(r"\d+", messages[-1]["content"])[:1] == [answer]
    return {"score": (looked_up + answered) / 2, "looked_up": looked_up}
