"""Messages to token ids and back, by a model's tokenizer and chat template."""

import hashlib
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from rollout.chat import pictures, reasoning
from rollout.chat.dialect import AGAIN, ASK, REPLY, Dialect
from rollout.chat.history import HERE, History, with_results_joined
from rollout.chat.tokenizer import decode, load_tokenizer
from rollout.images.processor import Processor
from rollout.records import Message, Schema, Segment
from rollout.text import clipped_values
from storage.errors import InputError

_BREAK = "\ufdd0"
"""In rendered text, a point that no token spans: it keeps a special token's spelling from becoming that token.
It is a Unicode noncharacter, reserved for such use, and never reaches the model."""

_PLAIN = (
    "{% for message in messages %}{{ message.content }}"
    "{{ {'system': '\\n\\n', 'assistant': eos_token}.get(message.role, '') }}{% endfor %}"
)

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
        self,
        tokenizer: Any,
        stop_ids: frozenset[int],
        context_length: int,
        template_args: dict[str, Any] | None = None,
        images: Processor | None = None,
    ) -> None:
        self.images = images or Processor("", SimpleNamespace(model_type="language"))
        self._wants_parts = False
        self.tokenizer, self.context_length = tokenizer, context_length
        self.max_characters = _MOST_CHARACTERS * context_length
        """A text of this length does not fit the context, so no more of a longer one need be kept."""
        self._args = template_args or {}
        self._fallback = _PLAIN if tokenizer.chat_template is None else None
        self._bos = (
            tokenizer.bos_token if tokenizer.encode("a")[0] == tokenizer.bos_token_id != self._ids("a")[0] else ""
        )
        self._newline = self._ids("\n")
        template = str(tokenizer.chat_template)
        # Some templates of models that see take no plain text.
        self._wants_parts = not self.images.why_not and ASK["content"] not in self._tried([ASK])
        self.dialect = dialect = Dialect(template, self._apply)
        self._adds_nothing = dialect.prompt.removeprefix(self._bos) == ASK["content"]
        if unused := [name for name in self._args if name not in template]:
            raise InputError(f"the chat template has no argument {unused[0]!r}; correct or remove it")
        added = tokenizer.added_tokens_decoder
        specials = {token.content: index for index, token in added.items() if token.special}
        self._ends = [_first_of(specials, ending, reasoning.marks_of(template)) for ending in dialect.endings]
        self.stop_ids = stop_ids.union(*self._ends)
        """The model's own, and those with which the template ends a turn."""
        frame = dialect.two_turns.partition(REPLY["content"])[2].partition(AGAIN["content"])[0] + dialect.header
        self._markers = [token.content for token in added.values() if token.content.strip() and token.content in frame]
        """The tokens that divide turns. DeepSeek's are not called special."""
        # They are sought in JSON.
        spellings = {json.dumps(one, ensure_ascii=False)[1:-1] for one in (*specials, *self._markers)}
        self._specials = re.compile("|".join(map(re.escape, sorted(spellings))) or "(?!)")
        self._starts = tuple(one for one in (*specials, *self._markers) if one in dialect.prompt)

    @classmethod
    def load(
        cls,
        folder: str,
        template: str | None = None,
        template_args: dict[str, Any] | None = None,
        image_args: dict[str, Any] | None = None,
    ) -> "Chat":
        """Read a Hugging Face folder or hub id, without its weights. `template` is Jinja text."""
        from transformers import GenerationConfig

        config, tokenizer = load_tokenizer(folder)
        if template is not None:
            tokenizer.chat_template = template
        elif tokenizer.chat_template is None and (processors := Path(folder, "chat_template.json")).is_file():
            tokenizer.chat_template = json.loads(processors.read_bytes())["chat_template"]
        text_config = config.get_text_config()
        sources = [config, text_config, tokenizer]
        with suppress(OSError):  # The file is optional.
            sources.append(GenerationConfig.from_pretrained(folder))
        stop_ids: set[int] = set()
        for ids in (getattr(source, "eos_token_id", None) for source in sources):
            stop_ids.update([ids] if isinstance(ids, int) else ids or [])
        length = getattr(text_config, "max_position_embeddings", None) or min(tokenizer.model_max_length, 2**20)
        return cls(tokenizer, frozenset(stop_ids), length, template_args, Processor(folder, config, image_args))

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

    def render(
        self,
        messages: list[Message],
        tools: Sequence[Schema] | None = None,
        *,
        rendered: bool = False,
        closed: bool = False,
        any_text: bool = False,
    ) -> str:
        """The text that `encode` tokenises.

        - `rendered`: the first message is a prompt that has met the template already.
        - `closed`: the last message is a finished reply, not one to go on with.
        - `any_text`: the template can refuse only the order of the roles, and nothing that the model decides. If it
          raises, it is given stand-ins for the texts, which are then put in their places as they are.
        """
        request = json.dumps([clipped_values(messages, self.max_characters), tools or None], ensure_ascii=False)
        is_usual = len(request) <= _USUAL_CHARACTERS * self.context_length
        try:
            return (self._render_cached if is_usual else self._render)(request, rendered, closed)
        except InputError:
            if not any_text:
                raise
        return self._render(request, rendered, closed, hidden=True)

    def is_rendered(self, text: str) -> bool:
        """Whether `text` is a whole prompt in this template's markers, up to the start of a reply."""
        header = self.dialect.header
        starts = [header.index(marker) for marker in self._markers if marker in header]
        return bool(starts) and text.lstrip().startswith(self._starts) and header[min(starts) :].rstrip() in text

    def end_of_turn(self, following: str | None = None) -> list[int]:
        """The stop token that ends a reply before a message of the role `following`. It need not be the EOS."""
        last, before_user, before_result = self._ends
        own = before_result + before_user if following == "tool" else before_user if following else []
        spelt = self._ids(self.dialect.endings[0])
        candidates = [*own, *last, *spelt, *before_user, self.tokenizer.eos_token_id, *sorted(self.stop_ids)]
        return [token for token in candidates if token in self.stop_ids][:1]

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
        ids, pending = list[int](), ""
        for part in pictures.split(text):
            if isinstance(part, str):
                pending += part
            else:
                before, own, after = self.images.spelling(part)
                ids += [*self._text_ids(pending + before, continues or bool(ids)), *own.tolist()]
                pending = after
        return (*ids, *self._text_ids(pending, continues or bool(ids)))

    def _text_ids(self, text: str, continues: bool) -> list[int]:
        ids: list[int] = []
        for index, piece in enumerate(text.split(_BREAK)):
            # SentencePiece puts a space before the start of a text, so a later piece is encoded behind a newline.
            behind = self._ids("\n" + piece) if index or continues else []
            skip = len(self._newline)
            ids += behind[skip:] if behind and behind[:skip] == self._newline else self._ids(piece)
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        """The text of ids from the middle of a sequence, with its special tokens and any leading space."""
        return decode(self.tokenizer, self._newline, [self.images.token or 0 if n < 0 else n for n in ids])

    def segment(self, prompt: str, completion: str) -> Segment:
        """Text that was sampled elsewhere, as a sequence to train on. No template is applied to `prompt`."""
        context = self.tokenize(self._bos + prompt.removeprefix(self._bos))
        if not context:
            raise InputError("the prompt is empty, so nothing predicts the completion's first token")
        ids = list(self.tokenize(completion, continues=True))
        if ids and ids[-1] in self.stop_ids:
            completion = completion.removesuffix(self.decode(ids[-1:]))
        else:
            ids += self.end_of_turn()
        messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]
        versions = [-1] * len(context) + [0] * len(ids)
        return Segment([*context, *ids], [0.0] * len(versions), versions, prompt, completion, messages, "stop")

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _content(self, message: Message, index: int) -> Any:
        """The content of the message at `index`, in which a user or a tool cannot spell a special token."""
        content = message.get("content")
        if content is None:
            return ""
        # Under a template that adds nothing, the first message is the whole prompt, with its own special tokens.
        if message["role"] not in ("user", "tool", "function") or index < self._adds_nothing:
            return content
        return json.loads(self._specials.sub(_broken, json.dumps(content, ensure_ascii=False)))

    @lru_cache(64)  # noqa: B019
    def _render_cached(self, request: str, rendered: bool, closed: bool) -> str:
        return self._render(request, rendered, closed)

    def _render(self, request: str, rendered: bool, closed: bool, hidden: bool = False) -> str:
        given, tools = json.loads(request)
        messages = [message | {"content": self._content(message, index)} for index, message in enumerate(given)]
        if not rendered:
            text = self._templated(messages, tools, closed, hidden)
            return self._bos + text.removeprefix(self._bos) if self._fallback else text
        bos, marks = self.tokenizer.bos_token or "", self.dialect.marks
        prompt = given[0]["content"]
        prompt = bos + prompt.removeprefix(bos) if self.dialect.prompt.startswith(bos) else prompt
        if len(messages) == 1:
            return prompt
        text = self._templated([messages[0] | {"content": HERE}, *messages[1:]], tools, closed, hidden)
        _, header, later = text.partition(HERE + self.dialect.header)
        if not header:
            raise InputError("the prompt is already rendered, so only the model's reply can follow it")
        return (reasoning.before_thought(prompt, marks) if marks else prompt) + later

    def _templated(self, messages: list[Message], tools: list[Schema] | None, closed: bool, hidden: bool) -> str:
        dialect, last = self.dialect, messages[-1]
        begun = last["role"] == "assistant" and not closed
        # Templates put an empty thought before a begun one, or cut it out. So it is added to their text as it is.
        thought = dialect.whole_thought(last["content"]) if begun and isinstance(last["content"], str) else None
        if thought:
            messages = [*messages[:-1], {"role": "assistant", "content": HERE}]
        history = History(dialect, with_results_joined(messages) if hidden else messages, tools)
        if hidden:
            history.hide_texts()
        options = {"add_generation_prompt": not (begun or closed), "continue_final_message": begun}
        text = history.restored(self._apply(history.messages, tools=history.tools, **options))
        if thought and dialect.marks:
            return reasoning.before_thought(text.removesuffix(HERE), dialect.marks) + thought
        return text

    def _tried(self, messages: list[Message]) -> str:
        with suppress(InputError):
            return self._apply(messages)
        return ""

    def _apply(self, messages: list[Message], **options: Any) -> str:
        return pictures.rendered(partial(self._call_template, **options), messages, self.images, self._wants_parts)

    def _call_template(self, messages: list[Message], **options: Any) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages, chat_template=self._fallback, tokenize=False, **options, **self._args
            )
        except Exception as error:  # A template is a program, and can raise anything.
            where = f" at line {line}" if (line := getattr(error, "lineno", None)) else ""
            raise InputError(f"the chat template failed{where}: {str(error)[:300]}") from None


def _broken(special: re.Match[str]) -> str:
    return special[0][0] + _BREAK + special[0][1:]


def _first_of(specials: dict[str, int], ending: str, marks: reasoning.Marks | None) -> list[int]:
    """The special token with which `ending` begins, if it has one. gpt-oss's also ends a thought, so it can't stop."""
    found = max((one for one in specials if ending.lstrip().startswith(one)), key=len, default=None)
    return [] if found is None or (marks and found in marks.end) else [specials[found]]
