"""Conversations that this model did not sample, as sequences to train on."""

import math
from collections.abc import Sequence

from rollout.chat import reasoning
from rollout.chat.dialect import REASONING_FIELDS, REPLY, Dialect
from rollout.chat.template import Chat
from rollout.images.ids import images_in
from rollout.records import Demonstration, Message, Schema, Segment, is_imitated
from storage.errors import InputError

_CALL_ENDS = "</tool_call>"


class TooLongError(InputError):
    """A conversation has more tokens than may be trained on."""


def segments(chat: Chat, shown: Demonstration, limit: int | None = None) -> list[Segment]:
    """`shown` as an episode would render it. Only the assistant's replies are in the loss, with the ends of its turns.

    Nothing sampled those tokens, so their logprobs are NaN. No segment may have over `limit` tokens.
    """
    prompt = shown.prompt
    messages, first, begun = [*prompt.messages, *shown.replies], len(prompt.messages), ""
    if not any(map(is_imitated, shown.replies)):
        raise InputError("it has no reply of the assistant's to imitate")
    if prompt.messages[-1]["role"] == shown.replies[0]["role"] == "assistant":
        # As in an episode, a turn that the prompt has begun is one message.
        first, begun = first - 1, prompt.messages[-1]["content"]
        messages[first : first + 2] = [shown.replies[0] | {"content": begun + shown.replies[0]["content"]}]
    rendered = chat.is_rendered(messages[0]["content"]) and first == 1
    found: list[Segment] = []
    spelt = ""
    for index in range(first, len(messages)):
        if not is_imitated(messages[index]):
            continue
        if index and messages[index - 1]["role"] == "assistant":
            raise InputError(f"message {index + 1} is the assistant's, and so is the one before it")
        context, ids = _turn(chat, messages[: index + 1], prompt.tools, begun * (index == first), rendered)
        end = chat.end_of_turn(_following(messages, index))
        if not (found and context.startswith(spelt)):
            found.append(Segment([], [], [], chat.shown(context), "", [], "stop", "template" if found else "start"))
            spelt = ""
        added, segment = chat.tokenize(context[len(spelt) :], continues=bool(spelt)), found[-1]
        segment.token_ids += [*added, *ids, *end]
        segment.versions += [-1] * len(added) + [0] * len(ids + end)
        segment.completion = (chat.shown(context) + chat.decode(ids))[len(segment.prompt) :]
        segment.messages, spelt = messages[: index + 1], context + chat.decode(ids + end)
        segment.tools, segment.images, segment.image_token = (
            prompt.tools,
            images_in(segment.token_ids),
            chat.images.token,
        )
        _finish(chat, segment, limit)
    return found


def of_text(chat: Chat, prompt: str, completion: str, limit: int | None = None) -> Segment:
    """A prompt that has met its template already, and what followed it up to any tool's result."""
    _refuse_overflow(chat, prompt + completion)
    return _finish(chat, chat.segment(prompt, before_results(completion)), limit)


def before_results(text: str) -> str:
    """A completion's text up to the calls before its first result, which the model must not learn to write."""
    before, result, _ = text.partition("<tool_response>")
    return "".join(before.rpartition(_CALL_ENDS)[:2]) if result and _CALL_ENDS in before else text


def _finish(chat: Chat, segment: Segment, limit: int | None) -> Segment:
    limit = min(limit or chat.context_length, chat.context_length)
    if len(segment.token_ids) > limit:
        raise TooLongError(f"it has over {limit:,} tokens")
    segment.logprobs = [0.0 if version < 0 else math.nan for version in segment.versions]
    return segment


def _refuse_overflow(chat: Chat, text: str) -> None:
    if chat.overflow(text):
        raise TooLongError(f"it has over {chat.context_length:,} tokens")


def _following(messages: list[Message], index: int) -> str | None:
    """The role that speaks next. A call hands over to a tool, even if the conversation ends before its result."""
    if messages[index].get("tool_calls") or messages[index].get("function_call"):
        return "tool"
    return messages[index + 1]["role"] if index + 1 < len(messages) else None


def _turn(
    chat: Chat, messages: list[Message], tools: Sequence[Schema], begun: str, rendered: bool
) -> tuple[str, list[int]]:
    """The text from which the model would write the last message, and what it would sample before its stop token."""
    whole = chat.render(messages, tools, rendered=rendered, closed=True)
    _refuse_overflow(chat, whole)
    start = [{"role": "assistant", "content": begun}] * bool(begun)
    context = chat.render([*messages[:-1], *start], tools, rendered=rendered)
    dialect, reply = chat.dialect, messages[-1]
    plain = reasoning.before_thought(context, dialect.marks) if dialect.marks else context
    if context != plain and whole.startswith(context):
        said = whole[len(context) :]
    elif whole.startswith(plain):
        said = whole[len(plain) :]
        context, said = (plain, said) if begun else _with_lost_thought(dialect, reply, context, plain, said)
    else:
        # gpt-oss's template respells earlier turns once there is a later answer.
        other = chat.render([*messages[:-1], REPLY], tools, rendered=rendered, closed=True)
        before = "".join(other.rpartition(REPLY["content"])[0].rpartition(dialect.header or "\0")[:2])
        if not (before and whole.startswith(before) and plain.endswith(dialect.header)):
            raise InputError(f"the chat template does not render message {len(messages)} as a reply to those before it")
        context, said = plain, whole[len(before) :]
    ids = chat.tokenize(said, continues=True)
    return context, list(ids[: next((at for at, token in enumerate(ids) if token in chat.stop_ids), None)])


def _with_lost_thought(dialect: Dialect, reply: Message, context: str, plain: str, said: str) -> tuple[str, str]:
    """R1's templates drop the thought of even the last reply, though the model would have written it.

    `plain` is `context` without any start of a thought, and `said` is what the template shows after that.
    """
    marks, thought = dialect.marks, thought_of(dialect, reply)
    if not (marks and thought) or thought in said or context.rstrip().endswith(marks.end):
        return plain, said
    written, ended, _ = (dialect.whole_thought(reply["content"]) or "").partition(marks.end)
    whole = (written if ended else dialect.opened(thought)) + marks.end + said
    opening = context[len(plain) :]
    return (context, whole[len(opening) :]) if whole.startswith(opening) else (plain, whole)


def thought_of(dialect: Dialect, reply: Message) -> str:
    """From a field of its own, or from the start of its content."""
    given = next((reply[key] for key in REASONING_FIELDS if isinstance(reply.get(key), str)), None)
    return (given or dialect.reader.split(str(reply.get("content") or ""))[0] or "").strip()
