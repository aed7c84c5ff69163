"""OpenAI's chat completions: POST /v1/chat/completions."""

import time
from collections.abc import Iterator
from typing import Any

from rollout.endpoint.exchange import (
    Answer,
    ApiError,
    Body,
    Event,
    Request,
    Stops,
    TokenLimit,
    call_of,
    refuse,
    result_of,
    schema_of,
    text_of,
)
from rollout.records import Message, Schema

_UNSUPPORTED = ("logprobs", "top_logprobs", "logit_bias", "frequency_penalty", "presence_penalty", "audio", "functions")


class Asked(Body):
    messages: list[Any]
    tools: list[Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    max_tokens: TokenLimit = None
    max_completion_tokens: TokenLimit = None
    stop: Stops = []
    stream_options: dict[str, Any] | None = None


def parse(given: Any) -> tuple[Asked, Request]:
    body = Asked.model_validate(given)
    refuse(**{name: given.get(name) for name in _UNSUPPORTED}, n=given.get("n") not in (None, 1))
    refuse(response_format=given.get("response_format") not in (None, {"type": "text"}))
    return body, Request(
        body.model,
        list(map(_message, body.messages)),
        list(map(tool, body.tools or [])),
        *choice(body.tool_choice),
        several_calls=body.parallel_tool_calls is not False,
        max_tokens=body.max_completion_tokens or body.max_tokens,
        stop=tuple(body.stop),
    )


def reply(body: Asked, answer: Answer) -> dict[str, Any]:
    only = {"index": 0, "message": _said(answer), "logprobs": None, "finish_reason": _finish_reason(answer)}
    return _head(body, answer, "chat.completion") | {"choices": [only], "usage": _usage(answer)}


def events(body: Asked, answer: Answer) -> Iterator[Event]:
    head, delta = _head(body, answer, "chat.completion.chunk"), _said(answer)
    for index, call in enumerate(delta.get("tool_calls", ())):
        call["index"] = index
    yield None, head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield None, head | {"choices": [{"index": 0, "delta": {}, "finish_reason": _finish_reason(answer)}]}
    if (body.stream_options or {}).get("include_usage"):
        yield None, head | {"choices": [], "usage": _usage(answer)}
    yield None, "[DONE]"


def error(error: ApiError) -> dict[str, Any]:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    return {"error": {"message": str(error), "type": kind, "param": None, "code": error.code}}


def tool(given: Any) -> Schema:
    """In either of OpenAI's spellings."""
    if not isinstance(given, dict) or given.get("type", "function") != "function":
        raise ApiError(f"only tools of the type function are supported, unlike {given!r:.80}")
    return schema_of(given.get("function", given))


def choice(given: Any) -> tuple[Any, str | None]:
    """In either of OpenAI's spellings."""
    match given:
        case None | "auto" | "none" | "required":
            return given or "auto", None
        case {"type": "function", "function": {"name": str(name)}} | {"type": "function", "name": str(name)}:
            return "required", name
    raise ApiError(f"tool_choice should be auto, none, required or one function, not {given!r:.80}")


def _message(given: Any) -> Message:
    match given:
        case {"role": "tool"}:
            return result_of(given.get("tool_call_id"), given.get("content"))
        case {"role": "system" | "developer" | "user" as role}:
            return {"role": "user" if role == "user" else "system", "content": text_of(given.get("content"))}
        case {"role": "assistant"} if isinstance(calls := given.get("tool_calls") or [], list):
            message: Message = {"role": "assistant", "content": text_of(given.get("content"))}
            if isinstance(thought := given.get("reasoning_content") or given.get("reasoning"), str):
                message["reasoning_content"] = thought
            return message | {"tool_calls": list(map(_call, calls))} if calls else message
    raise ApiError(f"this is no message of the system, the user, the assistant or a tool: {given!r:.80}")


def _call(given: Any) -> dict[str, Any]:
    match given:
        case {"function": {"name": name} as function}:
            return call_of(given.get("id"), name, function.get("arguments") or "{}")
    raise ApiError(f"a tool call should have a function with a name, unlike {given!r:.80}")


def _head(body: Asked, answer: Answer, kind: str) -> dict[str, Any]:
    return {"id": f"chatcmpl-{answer.id}", "object": kind, "created": int(time.time()), "model": body.model}


def _said(answer: Answer) -> Message:
    message: Message = {"role": "assistant", "content": answer.content or (None if answer.calls else "")}
    if answer.reasoning:
        message["reasoning_content"] = answer.reasoning
    return message | {"tool_calls": [call.spelt() for call in answer.calls]} if answer.calls else message


def _finish_reason(answer: Answer) -> str:
    return "tool_calls" if answer.calls else "length" if answer.is_cut else "stop"


def _usage(answer: Answer) -> dict[str, int]:
    prompt, completion = answer.prompt_tokens, answer.completion_tokens
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
