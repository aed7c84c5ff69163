"""Questions that the model can answer only by asking the warehouse."""

import re

# So small a model almost never makes a call by itself. The prompt shows it one, and begins the next for it.
BEGUN = '<tool_call>{"name": "stock", "arguments": {"item": "'
SHOWN = [
    {"role": "user", "content": "How many pens are left?"},
    {"role": "assistant", "content": BEGUN + 'pen"}}</tool_call>'},
    {"role": "tool", "name": "stock", "content": "9"},
    {"role": "assistant", "content": "There are 9."},
]


def questions():
    for item, count in {"lamp": 12, "chair": 40, "desk": 3, "mug": 85, "clock": 7, "rug": 21}.items():
        asked = [{"role": "user", "content": f"How many {item}s are left?"}, {"role": "assistant", "content": BEGUN}]
        yield {"prompt": SHOWN + asked, "answer": str(count)}


def score(messages, answer):
    return float(re.findall(r"\d+", messages[-1]["content"])[:1] == [answer])
