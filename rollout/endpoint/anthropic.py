"""Anthropic's Messages: POST /v1/messages."""

import json
from collections.abc import Iterator
from typing import Any

from rollout.endpoint.exchange import (
    Answer,
    ApiError,
    Body,
    ContextError,
    Event,
    Request,
    Stops,
    TokenLimit,
    arguments_of,
    call_of,
    refuse,
    result_of,
    schema_of,
    text_of,
)
from rollout.records import Message, Schema

_BILLING = "x-anthropic-billing-header:"
"""Claude Code sends a block of the system prompt that is meant for the API, and differs in each request."""
_ERRORS = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 500: "api_error"}


class Asked(Body):
    messages: list[Any]
    system: Any = None
    tools: list[Any] | None = None
    tool_choice: dict[str, Any] | None = None
    max_tokens: TokenLimit = None
    stop_sequences: Stops = []
    output_config: dict[str, Any] | None = None


def parse(given: Any) -> tuple[Asked, Request]:
    body = Asked.model_validate(given)
    refuse(**{name: given.get(name) for name in ("mcp_servers", "container", "output_format")})
    refuse(**{"output_config.format": (body.output_config or {}).get("format")})
    blocks = map(text_of, body.system if isinstance(body.system, list) else [body.system])
    return body, Request(
        body.model,
        [message for turn in body.messages for message in _messages(turn)],
        list(map(_tool, body.tools or [])),
        *_choice(body.tool_choice or {"type": "auto"}),
        several_calls=not (body.tool_choice or {}).get("disable_parallel_tool_use"),
        max_tokens=body.max_tokens,
        stop=tuple(body.stop_sequences),
        instructions="\n".join(text for text in blocks if not text.startswith(_BILLING)),
    )


def reply(body: Asked, answer: Answer) -> dict[str, Any]:
    ended = "stop_sequence" if answer.stop else "max_tokens" if answer.is_cut else "end_turn"
    return {
        "id": f"msg_{answer.id}",
        "type": "message",
        "role": "assistant",
        "model": body.model,
        "content": list(_blocks(answer)),
        "stop_reason": "tool_use" if answer.calls else ended,
        "stop_sequence": None if answer.calls else answer.stop,
        "usage": {"input_tokens": answer.prompt_tokens, "output_tokens": answer.completion_tokens},
    }


def events(body: Asked, answer: Answer) -> Iterator[Event]:
    whole = reply(body, answer)
    ending = {name: whole[name] for name in ("stop_reason", "stop_sequence")}
    begun: dict[str, Any] = (
        whole | dict.fromkeys(ending) | {"content": [], "usage": whole["usage"] | {"output_tokens": 0}}
    )
    steps: list[tuple[str, dict[str, Any]]] = [("message_start", {"message": begun})]
    for index, block in enumerate(whole["content"]):
        if (kind := block["type"]) == "tool_use":
            empty: Any = {"input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        else:
            empty, delta = {kind: ""}, {"type": f"{kind}_delta", kind: block[kind]}
        steps.append(("content_block_start", {"index": index, "content_block": block | empty}))
        steps += [("content_block_delta", {"index": index, "delta": delta}), ("content_block_stop", {"index": index})]
    steps += [("message_delta", {"delta": ending, "usage": whole["usage"]}), ("message_stop", {})]
    return ((name, {"type": name, **fields}) for name, fields in steps)


def error(error: ApiError) -> dict[str, Any]:
    is_full = isinstance(error, ContextError) and f"prompt is too long: {error.tokens} tokens > {error.limit} maximum"
    kind = _ERRORS.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": is_full or str(error)}}


def _tool(given: Any) -> Schema:
    if isinstance(given, dict) and given.get("type") not in (None, "custom"):
        raise ApiError(f"only tools with an input_schema are supported, unlike {given!r:.80}")
    return schema_of(given, "input_schema")


def _choice(given: dict[str, Any]) -> tuple[Any, str | None]:
    match given:
        case {"type": "auto" | "none" | "any" as kind}:
            return "required" if kind == "any" else kind, None
        case {"type": "tool", "name": str(name)}:
            return "required", name
    raise ApiError(f"tool_choice should be auto, none, any or one tool, not {given!r:.80}")


def _messages(turn: Any) -> Iterator[Message]:
    match turn:
        case {"role": "user" | "assistant" | "system" as role, "content": content}:
            for block in content if isinstance(content, list) and content else [content]:
                yield _message(role, block)
        case _:
            raise ApiError(f"a message should have the role user or assistant, and content, unlike {turn!r:.80}")


def _message(role: str, block: Any) -> Message:
    match role, block:
        case "user", {"type": "tool_result"}:
            return result_of(block.get("tool_use_id"), block.get("content"))
        case "assistant", {"type": "tool_use", "name": name}:
            return {"role": role, "content": "", "tool_calls": [call_of(block.get("id"), name, block.get("input", {}))]}
        case "assistant", {"type": "thinking", "thinking": str(thought)}:
            return {"role": role, "content": "", "reasoning_content": thought}
    return {"role": role, "content": text_of(block)}


def _blocks(answer: Answer) -> Iterator[dict[str, Any]]:
    if answer.reasoning:
        yield {"type": "thinking", "thinking": answer.reasoning, "signature": answer.id}
    if answer.content or not answer.calls:
        yield {"type": "text", "text": answer.content}
    for call in answer.calls:
        yield {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments_of(call.arguments)}
