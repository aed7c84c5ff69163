"""Messages to token ids and back, by a model's tokenizer and chat template."""

import hashlib
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Any

from rollout.chat.tool_calls import Schema, find_calls, read_call, spell_out_tools
from rollout.records import Message, Segment
from rollout.text import clipped_values
from storage.errors import InputError

_BREAK = "\ufdd0"
"""In rendered text, a point that no token spans: it keeps a special token's spelling from becoming that token.
It is a Unicode noncharacter, reserved for such use, and never reaches the model."""

_PLAIN = (
    "{% for message in messages %}{{ message.content }}"
    "{{ {'system': '\\n\\n', 'assistant': eos_token}.get(message.role, '') }}{% endfor %}"
)
_ASK = {"role": "user", "content": "probe_question"}
_STAND_IN = re.compile(r"rollbook_text_\d+_")

# Characters for each token of the context. No text with more than the most fits, and real text has under the usual.
_MOST_CHARACTERS, _USUAL_CHARACTERS = 64, 8
_PIECE_CHARACTERS = 2**14
_TOKENS_A_CUT = 16
"""More than a text gains by being cut in two."""


class Chat:
    """Owns a model's tokenizer, chat template and stop tokens: its way of writing a conversation.

    A model with no chat template gets the messages as plain text.
    """

    def __init__(
        self, tokenizer: Any, stop_ids: frozenset[int], context_length: int, template_args: dict[str, Any] | None = None
    ) -> None:
        self.tokenizer, self.stop_ids, self.context_length = tokenizer, stop_ids, context_length
        self.max_characters = _MOST_CHARACTERS * context_length
        """A text of this length does not fit the context, so no more of a longer one need be kept."""
        self._args = template_args or {}
        self._fallback = _PLAIN if tokenizer.chat_template is None else None
        self._bos = (
            tokenizer.bos_token if tokenizer.encode("a")[0] == tokenizer.bos_token_id != self._ids("a")[0] else ""
        )
        self._newline = self._ids("\n")
        specials = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        specials = [json.dumps(spelling, ensure_ascii=False)[1:-1] for spelling in specials]  # They are sought in JSON.
        self._specials = re.compile("|".join(map(re.escape, specials)) or "(?!)")
        probe = self._apply([_ASK], add_generation_prompt=True)
        if _ASK["content"] not in probe:
            raise InputError("the chat template never shows the user's message; it should be Jinja over `messages`")
        self._adds_nothing = probe.removeprefix(self._bos) == _ASK["content"]
        if unused := [name for name in self._args if name not in str(tokenizer.chat_template)]:
            raise InputError(f"the chat template has no argument {unused[0]!r}; correct or remove it")

    @classmethod
    def load(cls, folder: str, template: str | None = None, template_args: dict[str, Any] | None = None) -> "Chat":
        """Read a Hugging Face folder or hub id, without its weights. `template` is Jinja text."""
        from transformers import AutoConfig, AutoTokenizer, GenerationConfig

        try:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            tokenizer = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
        except Exception as error:  # The tokenizers library raises plain Exception.
            reason = str(error).strip().partition("\n")[0]
            raise InputError(f"cannot load the config and tokenizer of {folder}: {reason}") from None
        # With no files to read, transformers makes a tokenizer that has only its special tokens.
        if set(tokenizer.encode("a", add_special_tokens=False)) <= set(tokenizer.all_special_ids):
            raise InputError(f"{folder} has no tokenizer; save one there with save_pretrained")
        if template is not None:
            tokenizer.chat_template = template
        text_config = config.get_text_config()
        sources = [config, text_config, tokenizer]
        with suppress(OSError):  # The file is optional.
            sources.append(GenerationConfig.from_pretrained(folder))
        stop_ids: set[int] = set()
        for ids in (getattr(source, "eos_token_id", None) for source in sources):
            stop_ids.update([ids] if isinstance(ids, int) else ids or [])
        length = getattr(text_config, "max_position_embeddings", None) or min(tokenizer.model_max_length, 2**20)
        return cls(tokenizer, frozenset(stop_ids), length, template_args)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of what gives ids their meaning: the vocabulary, the merges and the special tokens."""
        backend = json.loads(self.tokenizer.backend_tokenizer.to_str())["model"] if self.tokenizer.is_fast else {}
        specials = sorted(index for index, token in self.tokenizer.added_tokens_decoder.items() if token.special)
        meaning = [sorted(self.tokenizer.get_vocab().items()), backend.get("merges"), specials]
        return hashlib.sha256(json.dumps(meaning).encode()).hexdigest()[:32]

    def encode(self, messages: list[Message], tools: Sequence[Schema] | None = None) -> list[int]:
        """The ids from which the model writes its next reply, or goes on with a last message that is its own."""
        return list(self.tokenize(self.render(messages, tools)))

    def render(self, messages: list[Message], tools: Sequence[Schema] | None = None) -> str:
        """The text that `encode` tokenises."""
        request = json.dumps([clipped_values(messages, self.max_characters), tools or None], ensure_ascii=False)
        is_usual = len(request) <= _USUAL_CHARACTERS * self.context_length
        return self._render_cached(request) if is_usual else self._render(request)

    def render_any_text(self, messages: list[Message], tools: Sequence[Schema] | None = None) -> str:
        """As `render`, but the template can refuse only the order of the roles, and nothing that the model decides.

        If it raises, it is given stand-ins for the texts, which are then put in their places as they are.
        """
        with suppress(InputError):
            return self.render(messages, tools)
        stand_ins, texts = [], dict[str, str]()
        for index, message in enumerate(_with_results_joined(messages)):
            if isinstance(message.get("content"), str):
                texts[stand_in := f"rollbook_text_{index}_"] = self._content(message, index)
                message = message | {"content": stand_in}
            stand_ins.append(message)
        return _STAND_IN.sub(lambda found: texts.get(found[0], found[0]), self.render(stand_ins, tools))

    def overflow(self, text: str) -> int:
        """At least how many tokens rendered `text` has if it is far too long for the context, and otherwise 0.

        A tokenizer needs hundreds of bytes for each character, so it is never given such a text whole.
        """
        if len(text) >= self.max_characters:
            return len(text) // _MOST_CHARACTERS
        tokens = 0
        if len(text) > _USUAL_CHARACTERS * self.context_length:
            for start in range(0, len(text), _PIECE_CHARACTERS):
                tokens += len(self._ids(self.shown(text[start : start + _PIECE_CHARACTERS]))) - _TOKENS_A_CUT
                if tokens >= self.context_length:
                    return tokens
        return 0

    @staticmethod
    def shown(text: str) -> str:
        """Rendered `text` as the model sees it."""
        return text.replace(_BREAK, "")

    @lru_cache(64)  # noqa: B019 (a process has one Chat; the episodes of a group ask for the same text)
    def tokenize(self, text: str, *, continues: bool = False) -> tuple[int, ...]:
        """The ids of rendered `text`, which starts a sequence or `continues` one."""
        ids: list[int] = []
        for index, piece in enumerate(text.split(_BREAK)):
            # SentencePiece puts a space before the start of a text, so a later piece is encoded behind a newline.
            behind = self._ids("\n" + piece) if index or continues else []
            skip = len(self._newline)
            ids += behind[skip:] if behind and behind[:skip] == self._newline else self._ids(piece)
        return tuple(ids)

    def decode(self, ids: Sequence[int]) -> str:
        """The text of ids from the middle of a sequence, with its special tokens and any leading space."""
        newline, text = self.tokenizer.decode(
            [self._newline, [*self._newline, *ids]], clean_up_tokenization_spaces=False
        )
        return text[len(newline) :]

    def segment(self, prompt: str, completion: str) -> Segment:
        """Text that was sampled elsewhere, as a sequence to train on. No template is applied to `prompt`."""
        context = self.tokenize(self._bos + prompt.removeprefix(self._bos))
        if not context:
            raise InputError("the prompt is empty, so nothing predicts the completion's first token")
        ids = list(self.tokenize(completion, continues=True))
        if ids and ids[-1] in self.stop_ids:
            completion = completion.removesuffix(self.decode(ids[-1:]))
        else:
            ids += self._end_of_turn
        messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]
        versions = [-1] * len(context) + [0] * len(ids)
        return Segment([*context, *ids], [0.0] * len(versions), versions, prompt, completion, messages, "stop")

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _content(self, message: Message, index: int) -> Any:
        """The content of the message at `index`, in which a user or a tool cannot spell a special token."""
        # Under a template that adds nothing, the first message is the whole prompt, with its own special tokens.
        if message["role"] not in ("user", "tool") or index < self._adds_nothing:
            return message["content"]
        content = json.dumps(message["content"], ensure_ascii=False)
        return json.loads(self._specials.sub(lambda m: m[0][0] + _BREAK + m[0][1:], content))

    @lru_cache(64)  # noqa: B019
    def _render_cached(self, request: str) -> str:
        return self._render(request)

    def _render(self, request: str) -> str:
        messages, tools = json.loads(request)
        for index, message in enumerate(messages):
            if "content" in message:
                message["content"] = self._content(message, index)
        if tools and not self._knows_tools:
            messages, tools = spell_out_tools(messages, tools), None
        begun = messages[-1]["role"] == "assistant"
        text = self._apply(messages, tools=tools, add_generation_prompt=not begun, continue_final_message=begun)
        return self._bos + text.removeprefix(self._bos) if self._fallback else text

    def _apply(self, messages: list[Message], **options: Any) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages, chat_template=self._fallback, tokenize=False, **options, **self._args
            )
        except Exception as error:  # A template is a program, and can raise anything.
            where = f" at line {line}" if (line := getattr(error, "lineno", None)) else ""
            raise InputError(f"the chat template failed{where}: {str(error)[:300]}") from None

    @cached_property
    def _end_of_turn(self) -> list[int]:
        """The stop token with which the template ends a reply, which need not be the tokenizer's EOS."""
        after = self._apply([_ASK, {"role": "assistant", "content": "probe_reply"}]).rpartition("probe_reply")[2]
        candidates = [*self._ids(after), self.tokenizer.eos_token_id, *sorted(self.stop_ids)]
        return [token for token in candidates if token in self.stop_ids][:1]

    @cached_property
    def _knows_tools(self) -> bool:
        """Whether the template shows tools and their results, and writes or asks for calls that we can read."""
        parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
        tools = [{"type": "function", "function": {"name": "probe_tool", "description": "x", "parameters": parameters}}]
        call = {"type": "function", "function": {"name": "probe_tool", "arguments": {"x": "probe_value"}}}
        result = {"role": "tool", "name": "probe_tool", "content": "probe_result"}
        try:
            asked = self._apply([_ASK], tools=tools, add_generation_prompt=True)
            answered = self._apply([_ASK, {"role": "assistant", "content": "x"}, result], tools=tools)
            called = self._apply([_ASK, {"role": "assistant", "content": "", "tool_calls": [call]}], tools=tools)
            reply = re.sub(r"(?s)^.*probe_question.*?(?=<tool_call>|\{)", "", called)
            calls = [read_call(text, tools) for text in find_calls(reply) if "probe_value" in text]
        except ValueError:
            return False
        readable = (
            calls == [("probe_tool", {"x": "probe_value"})] if "probe_value" in called else "<tool_call>" in asked
        )
        return "probe_tool" in asked and "probe_result" in answered and readable


def _with_results_joined(messages: list[Message]) -> list[Message]:
    """One message for the results of a reply's calls. Some templates allow no more, and the model chooses how many."""
    joined: list[Message] = []
    for are_results, run in groupby(
        messages, lambda one: one["role"] == "tool" and isinstance(one.get("content"), str)
    ):
        found = list(run)
        joined += [found[0] | {"content": "\n".join(one["content"] for one in found)}] if are_results else found
    return joined
