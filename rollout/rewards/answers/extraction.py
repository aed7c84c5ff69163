"""The one final answer in a reply or a worked solution.

It is chosen without a look at the reference, so no reply gets two guesses.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from rollout.rewards.answers.spelling import plain_text, standard
from rollout.rewards.answers.units import ARITHMETIC, DOUBT, SCALES, quantity

# No answer is longer, and no pattern is tried on more text than this at once unless it takes linear time.
LONGEST = 1000

_THOUGHT_BEGINS = re.compile(r"(?i)<(?:seed:)?think(?:ing)?>|\[THINK\]|<\|channel\|?>(?:analysis|thought)")
_THOUGHT_ENDS = re.compile(r"(?i)</(?:seed:)?think(?:ing)?>|\[/THINK\]|<\|channel\|>final<\|message\|>|<channel\|>")
_BOX = r"\\(?:boxed|fbox|framebox)\s*\{|<answer>"
_BRACKET = re.compile(rf"(?P<box>{_BOX})|</answer>|\\.|[{{}}]")
_BLANK = re.compile(r"\s*")
# What may stand between the boxes of one list: labels and punctuation, a clause with "and", or a doubt.
_LISTING = re.compile(
    r"(?is)(?:\W|\b[a-z](?:_\W?\d)?\b|\b(?:option |case )?\d+[.):]|\band\b)*+"
    r"|\W*and\b(?!.*\b(?:so|then|thus)\b)[^.]*"
    rf"|[^.]*(?:{DOUBT}).*"
)
_CORRECTION = re.compile(r"(?i)\b(?:wait|actually|no[,:.]|correction|mistake|wrong)")
_ANNOUNCEMENT = re.compile(r"(?i)\b(?:answer|correct option|correct choice)(?: is\b:?| ?:)|答案[是为:]:?")
_END_OF_STATEMENT = re.compile(rf"\n|(?<=[^A-Z])\. |</|(?<=\d) \((?![^)]*(?:{DOUBT}))(?=[^()\\]*[a-z]{{3}})")
_FORMULA = re.compile(r"(?s)\$\$(.+?)\$\$|\\\[(.+?)\\\]|\\\((.+?)\\\)|(?<!\\)\$(?!\s)([^$\n]+)(?<![\s\\])\$(?!\d)")
_CLOSING_FORMULA = re.compile(r"\b(?:is|get) (?:\$|\\\()([^$\d\n]+)(?:\$|\\\))\.?$")
_WORD = re.compile(
    rf"(?<![\\\w{{])(?!{ARITHMETIC}|and\b)(?:[A-Za-z]{{3,}}|(?i:is|it|so|we|he|of|to|in)\b|[A-Z]:|[^\x00-\u03ff])"
)
_DIGITS = r"(?:\d{1,3}(?:(?:,|\{,\})\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
# A minus straight after a word, number or bracket is a hyphen or a subtraction.
_NUMBER = re.compile(
    rf"(?:(?<![\w)])-(?:\\?\$)?)?(?:\d+ (?=\d+/\d))?(?:{_DIGITS})(?:/\d+|:\d\d?(?!\d)|[eE][-+]?\d+)*"
    rf"(?:(?: ?(?:{'|'.join(SCALES)}|\\pi|\\?%|percent\b)| {ARITHMETIC})+|(?P<letters>[A-Za-z]+))?"
)
_SCIENTIFIC = re.compile(r"(?<![\w.^/])([\d.]+) ?(?:[x*]|\\times|\\cdot) *10\^(?:\{(-?\d+)\}|(-?\d+))")
# What makes the number after it less than a whole answer.
_QUALIFIER = re.compile(rf"(?i)(?:[+*/^<]|\s>|\\(?:[lgn]eq?|times|cdot|pm)|\b(?:not|n't|negative)) ?\\?\$?$")
# "2 or 7" hedges, but "3 + 4 or 7" and "0.6 or 60%" say one thing twice.
_ALTERNATIVE = re.compile(r"(?:^|[^-+*/] )\\?\$?-?[\d.,]+\W*\bor(?: \w+)? \\?\$?$|\bbetween \S+ and \\?\$?$")


class _Box(NamedTuple):
    start: int
    end: int
    content: slice


def of_reply(reply: str) -> str:
    """The answer that `reply` gives once it has stopped thinking, or nothing."""
    said = plain_text(_THOUGHT_BEGINS.split(_THOUGHT_ENDS.split(reply)[-1], maxsplit=1)[0]).strip()
    marked = _marked(said)
    if marked is not None:
        return marked
    # Without a mark, numbers and punctuation are working rather than a list.
    return _stated(said) if re.search(r"[\\^(+*=]|\d[a-z]\b|^[A-J]\)|^\D*$", said) else _last_value(said)


def of_reference(reference: str) -> str:
    """The answer in a data set's column, which holds either that alone or a solution that ends in it."""
    text = plain_text(_THOUGHT_ENDS.split(reference)[-1]).strip()
    return _marked(text) or _stated(text) or text


def _marked(text: str) -> str | None:
    """What is in the last boxes, else after the last ####, else after "Answer:". None if there is no such mark."""
    if boxes := list(_boxes(text)):
        return ", ".join(_last_listed(boxes, text))
    if re.search(r"\\(?:boxed|fbox|framebox)\s*\{(?!\s*\})", text):
        return ""  # The text ends inside its box.
    if "####" in text:
        rest = text.rpartition("####")[2].strip()
        line = rest.partition("\n")[0].partition("</")[0]
        if _is_bare(line) and (not _WORD.match(line) or line == rest):
            return line
        text = rest
    *before, rest = _ANNOUNCEMENT.split(text)
    line = _END_OF_STATEMENT.split(rest.strip()[: LONGEST + 1])[0].rstrip("! ")
    # A calculation after "Answer:" may be only the first step.
    if before and _is_bare(line) and not re.search(r"\d.*=", line) and not _CORRECTION.search(rest):
        return line if not _WORD.match(line) or not _last_value(rest) else None
    return None


def _boxes(text: str) -> Iterator[_Box]:
    r"""Each closed \boxed{} and <answer> that holds something, in the order in which they close."""
    opened: list[re.Match[str]] = []
    for bracket in _BRACKET.finditer(text) if re.search(_BOX, text) else ():
        if bracket["box"] or bracket[0] == "{":
            opened.append(bracket)
        elif opened and bracket[0] == ("</answer>" if opened[-1][0] == "<answer>" else "}"):
            start = opened.pop()
            if start["box"] and not _BLANK.fullmatch(text, start.end(), bracket.start()):
                yield _Box(start.start(), bracket.end(), slice(start.end(), bracket.start()))


def _last_listed(boxes: list[_Box], text: str) -> list[str]:
    """The last box's answer, and those of the boxes that are listed with it."""
    listed = [boxes[-1]]
    for box in reversed(boxes):
        if box.end <= listed[-1].start:
            gap = text[box.end : listed[-1].start]
            if len(gap) > 80 or _CORRECTION.search(gap) or not _LISTING.fullmatch(re.sub(r"\\[a-z]+", "", gap)):
                break
            listed.append(box)
    answers = [(_tagged if text[box.start] == "<" else str.strip)(text[box.content]) for box in reversed(listed)]
    return list(dict.fromkeys(answers))


def _tagged(content: str) -> str:
    """The answer between <answer> tags, where there may be a box or a whole paragraph."""
    content = re.sub("</?answer>", " ", content)
    marked = _marked(content)
    return (_stated(content.strip()) or content) if marked is None else marked


def _stated(text: str) -> str:
    return text if _is_bare(text) and "\n" not in text else _last_value(text)


def _is_bare(text: str) -> bool:
    """Whether `text` is an answer and no more: a formula, a quantity, a choice, a list of these, or a word."""
    if len(text) > LONGEST:
        return False
    value = quantity(standard(text)).value
    is_choice = re.match(r"\([A-J]\)|[A-J]\)", value)
    return bool(value) and bool(is_choice or value.isalpha() or not _WORD.search(re.sub(DOUBT, "", value)))


def _last_value(text: str) -> str:
    """The last number in prose, with the rest of the formula that it is a part of, or else a closing formula."""
    if (closing := _CLOSING_FORMULA.search(text[-LONGEST:])) and _is_bare(closing[1]):
        return closing[1]
    last = re.match(r"(?s).*\d", text)
    if not last:
        return ""
    head = _SCIENTIFIC.sub(r"\1e\2\3", text[max(0, last.end() - LONGEST) : last.end() + 1])
    text, at = head + text[last.end() + 1 : last.end() + LONGEST], len(re.sub(r"\D$", "", head))
    for formula in _FORMULA.finditer(text):
        if formula.start() < at <= formula.end():
            result = re.split(r"\\approx", formula[formula.lastindex or 0])[-1]
            if _is_bare(result) and "\\begin" not in result:
                return result + "".join(re.findall(rf"^ (?:{'|'.join(SCALES)})", text[formula.end() :]))
    word = re.split(r"[\s=]", text[:at])[-1] + re.split(r"[\s=]", text[at:])[0]
    if re.search(r"\\(?:[dt]?frac|sqrt|binom)|sqrt\(|\w_|\^", word):
        return word.rstrip(",;")
    number = list(_NUMBER.finditer(text))[-1]
    before = text[: number.start()][-40:]
    if _QUALIFIER.search(before) or ("%" not in number[0] and _ALTERNATIVE.search(before)):
        return ""
    return number[0].removesuffix(letters := number["letters"] or "") + f" {letters}"
