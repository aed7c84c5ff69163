"""What is tried on the user's own chat template before a run starts."""

from collections.abc import Iterator, Sequence

from rollout.chat.dialect import AGAIN, ASK
from rollout.chat.template import Chat
from rollout.records import Schema
from storage.errors import InputError


def check_tools(chat: Chat, tools: Sequence[Schema]) -> None:
    """Render a call and its result as an episode would, and raise InputError unless the model would see them."""
    name = tools[0]["function"]["name"]
    call = {"role": "assistant", "content": chat.dialect.example}
    messages = [ASK, call, {"role": "tool", "name": name, "content": "probe_result"}]
    try:
        text = chat.render(messages, tools)
    except InputError as error:
        raise InputError(f"rollout.tools: a call and its result cannot be rendered, because {error}") from None
    wanted = {f"the tool {tool['function']['name']}": tool["function"]["name"] for tool in tools}
    for what, spelling in (wanted | {"a tool's result": "probe_result"}).items():
        if spelling not in text:
            raise InputError(f"rollout.tools: the chat template never shows {what}; set data.chat_template")


def notes(chat: Chat, *, has_tools: bool, has_turns: bool) -> Iterator[str]:
    dialect = chat.dialect
    if has_tools and not (dialect.has_tool_format and dialect.lists_tools):
        lack = "does not list tools" if dialect.has_tool_format else "has no tool-call format that Rollbook can read"
        yield (
            f"The chat template {lack}. So the tools are listed in the first message, and the model is asked to write "
            f"{dialect.example!r}."
        )
    if has_turns and AGAIN["content"] not in dialect.two_turns:
        yield "The chat template refuses or leaves out a second message of the user's, so the model can't be shown one."
