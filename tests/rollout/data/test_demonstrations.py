import json

import pandas as pd
import pytest

from rollout.code import Code
from rollout.data.config import DataConfig
from rollout.data.demonstrations import Demonstrations
from storage.errors import InputError

SYSTEM, ASK, SAY = (
    {"role": r, "content": c} for r, c in (("system", "Be."), ("user", "Add\n\n1 2"), ("assistant", "3"))
)
CALL = {"name": "add", "arguments": {"a": 1}}
TOOL = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {}}}
LAYOUTS = {
    "messages": {"messages": [SYSTEM, ASK, SAY]},
    "text": {"system": "Be.", "prompt": ASK["content"], "completion": "3"},
    "chat": {"prompt": [SYSTEM, ASK], "completion": [SAY]},
    "question": {"system": "Be.", "Question": ASK["content"], "Answer": 3},
    "sharegpt": {
        "system": "Be.",
        "conversations": [{"from": "human", "value": ASK["content"]}, {"from": "gpt", "value": "3"}],
    },
    "alpaca": {"system": "Be.", "instruction": "Add", "input": "1 2", "output": "3"},
    "dolly": {"system_prompt": "Be.", "instruction": "Add", "context": "1 2", "response": "3"},
    "beside a prompt": {"prompt": "ignored", "messages": [SYSTEM, ASK, SAY]},
}


@pytest.fixture
def read(tmp_path):
    def read(rows, suffix="jsonl", holdout=0, **settings):
        path = tmp_path / f"rows.{suffix}"
        if suffix == "jsonl":
            path.write_text("\n".join(map(json.dumps, rows)))
        else:
            getattr(pd.DataFrame(rows), f"to_{suffix}")(path, index=False)
        config = DataConfig(demonstrations=str(path), **settings)
        return Demonstrations(config.demonstrations, config, Code(), holdout=holdout)

    return read


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_in_every_format_gives_the_same_conversation(read, layout, suffix):
    found = read([LAYOUTS[layout]], suffix)[0]
    assert (found.prompt.messages, found.replies) == ([SYSTEM, ASK], [SAY])


def test_sharegpts_calls_and_results_become_standard_messages(read):
    turns = [("human", "Go."), ("function_call", json.dumps(CALL)), ("observation", "1"), ("gpt", "3")]
    found = read([{"conversations": [{"from": a, "value": b} for a, b in turns], "tools": json.dumps([TOOL])}])[0]
    call = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]}
    assert found.replies == [call, {"role": "tool", "content": "1"}, SAY]
    assert found.prompt.tools == [{"type": "function", "function": TOOL}]


def test_a_turn_that_comes_in_several_messages_is_one(read):
    call = {"type": "function", "function": CALL}
    parts = [{"reasoning_content": "Hm."}, {"content": "Wait."}, {"tool_calls": [call]}]
    found = read([{"messages": [ASK, *({"role": "assistant"} | part for part in parts)]}])[0]
    assert found.replies == [{"role": "assistant"} | parts[0] | parts[1] | parts[2]]


@pytest.mark.parametrize("order", [1, -1])
def test_each_row_says_for_itself_whether_its_messages_are_whole(read, order):
    found = read([{"messages": [ASK], "answer": "3"}, {"messages": [ASK, SAY], "answer": "three"}][::order])
    assert [(found[n].prompt.messages, found[n].replies) for n in (0, 1)] == [([ASK], [SAY])] * 2


def test_a_completion_in_json_with_a_role_is_text(read):
    said = json.dumps({"name": "Ada", "role": "admin"})
    assert read([{"prompt": "Who?", "completion": said}])[0].replies == [SAY | {"content": said}]


def test_alpacas_history_comes_before_its_instruction(read):
    found = read([{"instruction": "Now?", "input": "", "output": "3", "history": [["Then?", "2"]]}])[0]
    assert [message["content"] for message in found.prompt.messages] == ["Then?", "2", "Now?"]


def test_the_system_prompt_applies_to_all_and_the_prompt_template_to_prompts(read):
    settings = {"system_prompt": "New.", "prompt_template": "Q: {prompt}"}
    texts = [[m["content"] for m in read([LAYOUTS[n]], **settings)[0].prompt.messages] for n in ("text", "messages")]
    assert texts == [["New.", "Q: " + ASK["content"]], ["New.", ASK["content"]]]


@pytest.mark.parametrize(
    "good, bad, cause",
    [
        ("messages", {"messages": "hello"}, "should be a list of messages"),
        ("messages", {"messages": [ASK, SAY], "tools": ["add"]}, "not a list of tools' schemas"),
        ("sharegpt", {"conversations": [{"from": "narrator", "value": "x"}]}, "a message needs a role"),
        ("alpaca", LAYOUTS["alpaca"] | {"history": ["x"]}, "list of pairs"),
    ],
)
def test_a_bad_row_is_named(read, good, bad, cause):
    with pytest.raises(InputError, match=f"rows.jsonl, line 2: .*{cause}"):
        read([LAYOUTS[good], bad])


def test_a_file_of_prompts_is_refused_with_its_columns(read):
    with pytest.raises(InputError, match=r"found no messages.*\['prompt'\]"):
        read([{"prompt": "Add"}])


@pytest.mark.parametrize("count, held", [(19, 0), (40, 2), (6000, 256)])
def test_held_out_rows_are_in_no_epoch_and_every_other_is_once(read, count, held):
    found = read([{"prompt": str(n), "completion": "x"} for n in range(count)], holdout=0.05)
    assert len(found.held_out) == held
    for seed, epoch in ((0, 0), (0, 1), (1, 0)):
        assert sorted([*found.order(seed, epoch), *found.held_out]) == list(range(count))
