"""OpenAI's Responses: POST /v1/responses."""

import time
from collections.abc import Iterator
from typing import Any

from rollout.endpoint import chat_completions
from rollout.endpoint.exchange import (
    Answer,
    ApiError,
    Body,
    Event,
    Request,
    TokenLimit,
    call_of,
    refuse,
    result_of,
    text_of,
)
from rollout.records import Message

error = chat_completions.error
_PREFIX = "resp_"


class Asked(Body):
    input: str | list[Any]
    instructions: str | None = None
    tools: list[Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    max_output_tokens: TokenLimit = None
    previous_response_id: str | None = None
    text: dict[str, Any] | None = None


def parse(given: Any) -> tuple[Asked, Request]:
    body = Asked.model_validate(given)
    refuse(**{name: given.get(name) for name in ("conversation", "background", "prompt", "top_logprobs")})
    refuse(**{"text.format": (body.text or {}).get("format") not in (None, {"type": "text"})})
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    return body, Request(
        body.model,
        list(map(_message, items)),
        list(map(chat_completions.tool, body.tools or [])),
        *chat_completions.choice(body.tool_choice),
        several_calls=body.parallel_tool_calls is not False,
        max_tokens=body.max_output_tokens,
        previous_id=body.previous_response_id and body.previous_response_id.removeprefix(_PREFIX),
        instructions=body.instructions or "",
    )


def reply(body: Asked, answer: Answer) -> dict[str, Any]:
    is_cut = answer.is_cut and not answer.calls
    # The Agents SDK raises on an incomplete response. An agent that set no limit of its own is not written for that.
    is_incomplete = is_cut and answer.completion_tokens == body.max_output_tokens
    return {
        "id": _PREFIX + answer.id,
        "object": "response",
        "created_at": int(time.time()),
        "model": body.model,
        "status": "incomplete" if is_incomplete else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
        "error": None,
        "output": list(_items(answer)),
        "tools": body.tools or [],
        "tool_choice": body.tool_choice or "auto",
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "usage": {
            "input_tokens": answer.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": answer.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": answer.prompt_tokens + answer.completion_tokens,
        },
    }


def events(body: Asked, answer: Answer) -> Iterator[Event]:
    whole = reply(body, answer)
    begun: dict[str, Any] = whole | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
    steps = [("created", {"response": begun}), ("in_progress", {"response": begun})]
    steps += [step for index, item in enumerate(whole["output"]) for step in _steps(index, item)]
    for number, (name, fields) in enumerate([*steps, (whole["status"], {"response": whole})]):
        yield f"response.{name}", {"type": f"response.{name}", "sequence_number": number, **fields}


def _message(item: Any) -> Message:
    match item:
        case {"type": "function_call", "name": name}:
            call = call_of(item.get("call_id"), name, item.get("arguments") or "{}")
            return {"role": "assistant", "content": "", "tool_calls": [call]}
        case {"type": "function_call_output", "output": output}:
            return result_of(item.get("call_id"), output)
        case {"type": "reasoning"}:
            thought = text_of(item.get("content") or item.get("summary"))
            return {"role": "assistant", "content": ""} | ({"reasoning_content": thought} if thought else {})
        case {"role": "system" | "developer" | "user" | "assistant" as role}:
            return {"role": "system" if role == "developer" else role, "content": text_of(item.get("content"))}
        case {"type": "item_reference", "id": str(item_id)}:
            kind, _, own = item_id.partition("_")
            return {"role": "assistant", "content": ""} | ({} if kind == "rs" else {"refers_to": own})
    raise ApiError(f"input can hold messages, reasoning, function calls and their outputs, and not {item!r:.80}")


def _items(answer: Answer) -> Iterator[dict[str, Any]]:
    if answer.reasoning:
        content = [{"type": "reasoning_text", "text": answer.reasoning}]
        yield {"type": "reasoning", "id": f"rs_{answer.id}", "summary": [], "content": content}
    done = {"status": "completed"}
    if answer.content or not answer.calls:
        part = {"type": "output_text", "text": answer.content, "annotations": [], "logprobs": []}
        yield {"type": "message", "id": f"msg_{answer.id}", "role": "assistant", "content": [part]} | done
    for call in answer.calls:
        fields = {"call_id": call.id, "name": call.name, "arguments": call.arguments}
        yield {"type": "function_call", "id": f"fc_{call.id}"} | fields | done


def _steps(index: int, item: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The events of one item of the output."""
    at, is_call = {"item_id": item["id"], "output_index": index}, item["type"] == "function_call"
    empty: dict[str, Any] = {"arguments": ""} if is_call else {"content": []}
    yield "output_item.added", {"output_index": index, "item": item | empty | {"status": "in_progress"}}
    if is_call:
        yield "function_call_arguments.delta", at | {"delta": item["arguments"]}
        yield "function_call_arguments.done", at | {"name": item["name"], "arguments": item["arguments"]}
    else:
        (part,), at = item["content"], at | {"content_index": 0}
        yield "content_part.added", at | {"part": part | {"text": ""}}
        yield f"{part['type']}.delta", at | {"delta": part["text"], "logprobs": []}
        yield f"{part['type']}.done", at | {"text": part["text"], "logprobs": []}
        yield "content_part.done", at | {"part": part}
    yield "output_item.done", {"output_index": index, "item": item}
