"""The built-in rewards. They are written as a user would write them."""

import logging
import re
from decimal import Decimal
from functools import lru_cache
from typing import Any

_DIGITS = r"(?:\d{1,3}(?:(?:,|\{,\})\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
# A minus straight after a word, number or bracket is a hyphen or a subtraction.
_NUMBER = re.compile(
    rf"(?:(?<![\w)])[-\u2212](?:\\?\$)?)?(?:\\[dt]?frac\{{\d+\}}\{{\d+\}}|(?:{_DIGITS})(?:/\d+|[eE][-+]?\d+)?)(?:\\?%)?"
)
_QUANTITY = re.compile(rf"(?:\\?\$|[€£])?({_NUMBER.pattern})(?: [A-Za-z]{{3,}}(?: [A-Za-z]+)?)?")
_PROSE = re.compile(r"(?<![\\\w])[A-Za-z]{2,}(?: [A-Za-z]{2,}|(?: \d+)?:)|^\W*[A-Za-z]{3,}\W*$")
_BRACE = re.compile(r"\\boxed\s*\{|\\.|[{}]")


def math(completion: str, answer: Any) -> float | None:
    """1 if the completion's final answer equals the reference's, else 0."""
    if isinstance(answer, list | dict):
        raise TypeError(f"math needs an answer that is text or a number, not {answer!r:.80}")
    reference = format(Decimal(str(answer)), "f") if isinstance(answer, float) else str(answer).strip()
    if answer is None or not reference:
        return None
    given = _marked(completion) or _last_number(completion)
    return float(bool(given) and _equal(_marked(reference) or _stated(reference, reference), given))


def exact(completion: str, answer: Any) -> float | None:
    """1 if the completion is the answer, or one of a list of answers, apart from white space at its ends."""
    answers = answer if isinstance(answer, list) else [answer]
    # A column of whole numbers turns into floats as soon as it has a gap.
    answers = answers + [int(each) for each in answers if isinstance(each, float) and each.is_integer()]
    texts = {str(each).strip() for each in answers if each is not None} - {""}
    return float(completion.strip() in texts) if texts else None


def regex(pattern: str, completion: str) -> float:
    """1 if `pattern` is found in the completion, else 0."""
    return float(re.search(pattern, completion) is not None)


def length(limit: int, margin: float, completion_ids: list[int]) -> float:
    """DAPO's soft penalty: 0 until the last `margin` share of `limit` tokens, then linearly down to -1."""
    return max(-1.0, min(0.0, (limit - len(completion_ids)) / (margin * limit) - 1))


def _marked(text: str) -> str:
    r"""What the last closed \boxed{} holds, else what follows the last ####, else nothing."""
    boxed = slice(0)
    opened: list[re.Match[str]] = []
    for brace in _BRACE.finditer(text):
        if brace[0] == "{" or brace[0].startswith(r"\boxed"):
            opened.append(brace)
        elif brace[0] == "}" and opened and (start := opened.pop())[0] != "{":
            boxed = slice(start.end(), brace.start()) if text[start.end() : brace.start()].strip() else boxed
    if text[boxed] or "####" not in text:
        return text[boxed]
    rest = text.rpartition("####")[2].strip()
    return _stated(re.split(r"\n|<[/|]", rest)[0], rest)


def _stated(line: str, whole: str) -> str:
    """`line` if it is an expression or a quantity. If it is a sentence or heading, the last formula or number."""
    is_prose = _PROSE.search(re.sub(r"\\[a-z]+\{[^{}]*\}", "", line)) and not _QUANTITY.fullmatch(_bare(line))
    if not is_prose:
        return line
    return [_last_number(whole) or line, *re.findall(r"\$([^$]+)\$\.?$", line.strip())][-1]


def _last_number(text: str) -> str:
    return ["", *_NUMBER.findall(text)][-1]


def _bare(expression: str) -> str:
    return expression.strip().rstrip(".").removeprefix("**").removesuffix("**").rstrip(".")


@lru_cache(maxsize=1024)
def _equal(reference: str, given: str) -> bool:
    # Imported late: SymPy takes a second and 60 MB, which only a process that scores `math` should pay.
    from math_verify import parse, verify

    # Its own time limits are off, as they turn a slow answer into a wrong one and cannot interrupt C. It warns of that.
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    parsed = [parse(rf"\boxed{{{_latex(each)}}}", parsing_timeout=0) for each in (reference, given)]
    return verify(*parsed, timeout_seconds=None)


def _latex(expression: str) -> str:
    """`expression` without the separators, currency and units that math-verify would read as a set or a product."""
    expression = _bare(expression).replace("\u2212", "-")
    if quantity := _QUANTITY.fullmatch(expression):
        return re.sub(r"\{,\}|,|\\?\$", "", quantity[1]).replace("e", "E")
    return expression
