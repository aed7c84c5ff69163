"""Conversations that this model did not sample, as sequences to train on."""

from collections.abc import Sequence

from rollout.chat import reasoning
from rollout.chat.template import Chat
from rollout.records import Message, Schema, Segment
from storage.errors import InputError

_CALL_ENDS = "</tool_call>"


def segments(chat: Chat, messages: list[Message], first: int, tools: Sequence[Schema] | None = None) -> list[Segment]:
    """`messages` as an episode would render them. Only the assistant's, from the index `first`, are in the loss."""
    found: list[Segment] = []
    spelt = ""
    for index in range(first, len(messages)):
        if messages[index]["role"] != "assistant":
            continue
        context, ids = _turn(chat, messages[: index + 1], tools)
        end = chat.end_of_turn(messages[index + 1]["role"] if index + 1 < len(messages) else None)
        if not (found and context.startswith(spelt)):
            found.append(Segment([], [], [], chat.shown(context), "", [], "stop"))
            spelt = ""
        added, segment = chat.tokenize(context[len(spelt) :], continues=bool(spelt)), found[-1]
        segment.token_ids += [*added, *ids, *end]
        segment.versions += [-1] * len(added) + [0] * len(ids + end)
        segment.logprobs = [0.0] * len(segment.versions)
        segment.completion = (chat.shown(context) + chat.decode(ids))[len(segment.prompt) :]
        segment.messages, spelt = messages[: index + 1], context + chat.decode(ids + end)
    return found


def before_results(text: str) -> str:
    """A completion's text up to the calls before its first result, which the model must not learn to write."""
    before, result, _ = text.partition("<tool_response>")
    return "".join(before.rpartition(_CALL_ENDS)[:2]) if result and _CALL_ENDS in before else text


def _turn(chat: Chat, messages: list[Message], tools: Sequence[Schema] | None) -> tuple[str, list[int]]:
    """The text from which the model would write the last message, and what it would sample before its stop token."""
    context, whole = chat.render(messages[:-1], tools), chat.render(messages, tools, closed=True)
    if not whole.startswith(context) and chat.dialect.marks:
        context = reasoning.before_thought(context, chat.dialect.marks)
    if not whole.startswith(context):
        raise InputError(f"the chat template does not render message {len(messages)} as a reply to those before it")
    ids = chat.tokenize(whole[len(context) :], continues=True)
    return context, list(ids[: next((at for at, token in enumerate(ids) if token in chat.stop_ids), None)])
