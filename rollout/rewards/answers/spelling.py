"""The many ways to write one answer, rewritten as one."""

import re
import unicodedata
from collections.abc import Callable

Rules = list[tuple[str, str | Callable[[re.Match[str]], str]]]

_SYMBOLS = str.maketrans(
    dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}\N{FIGURE DASH}\N{HYPHEN}", "-")
    | dict.fromkeys("\N{MULTIPLICATION SIGN}\N{MIDDLE DOT}\N{DOT OPERATOR}", r"\times ")
    | dict.fromkeys("\N{ZERO WIDTH SPACE}\N{WORD JOINER}\N{ZERO WIDTH NO-BREAK SPACE}", "")
    | {"\N{UNION}": r"\cup ", "\N{FRACTION SLASH}": "/", "÷": "/", "°": r"^\circ", "π": r"\pi ", "∞": r"\infty "}
    | {"±": r"\pm ", "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "≈": r"\approx ", "∈": r"\in ", "√": r"\sqrt"}
)


def _plain(characters: str) -> str:
    return unicodedata.normalize("NFKC", characters)


def _repeating(match: re.Match[str]) -> str:
    whole, fixed, period = match.groups()
    above = int(whole + fixed + period) - int(f"0{whole}{fixed}")
    return rf"\frac{{{above}}}{{{'9' * len(period)}{'0' * len(fixed)}}}"


# Unicode's own normal form would make 52 of five squared, so what it flattens is rewritten first.
_UNICODE: Rules = [
    ("[⁰¹²³⁴-⁹⁺⁻ⁿ]+", lambda match: f"^{{{_plain(match[0])}}}"),
    ("[₀-₉]+", lambda match: f"_{{{_plain(match[0])}}}"),
    ("[¼-¾⅐-⅞]", lambda match: r"\frac{{{}}}{{{}}}".format(*_plain(match[0]).split("\N{FRACTION SLASH}"))),
    (r"√ ?(\d+(?:\.\d+)?)", r"\\sqrt{\1}"),
    (r"[^\x00-\x7f]", lambda match: str(unicodedata.decimal(match[0], _plain(match[0])))),
]
_MARKUP: Rules = [
    (r"<\|\w+\|>", "\n"),
    (r"\\boxed (-?[\w.]*\w)", r"\\boxed{\1}"),
    (r'"answer" ?: ?(?:"([^"]*)"|([-\d.]+))', r"\nAnswer: \1\2\n"),
    (r"(?<=[\d)])\*\*(?=\d)", "^"),
    (r"\*\*|__|`", ""),
    (r"(?<![\w)}])([*_])(?=\S)([^*_\n]{1,80})(?<=\S)\1(?!\w)", r"\2"),
]
_LAYOUT: Rules = [
    (r"(?<=\d)(?:\{,\}|,\\! ?|\\,)(?=\d{3}(?!\d))", ""),
    (r"\\\\", r"\\\\ "),  # The end of a matrix's row is not the start of a command.
    (r"(?<!\\)\\[()\[\]!]|\\?\$|[€£¥₹]|\\(?:left|right|displaystyle|[bB]igg?[lr]?|rm|bf)(?![a-z])", ""),
    (r"(?<!\\)\\[,;: ]|~|\\q?quad", " "),
    (r"\\(?:text[a-z]*|math(?:rm|bf|it|sf)|mbox|boxed|boldsymbol|underline)\s*\{((?:[^{}]|\{[^{}]*\})*)\}", r" \1 "),
    (r"\\[dtc]frac", r"\\frac"),
    (r"\^\s*(?:\\circ|\{\s*\\circ\s*\})|\\degree", " degrees "),
    (r"\\?%|\bper ?cent\b", "%"),
    (r"(?i)(?<![a-z])([ap])\.m\b\.?", r"\1m"),
    (r"\s+", " "),
    (r"^<([^<>,]+)>$", r"\1"),
    (r"^ ?(?:(?:\\approx|=|about|approximately|exactly) ?)?|[ .,;]+$", ""),
]
_NUMBERS: Rules = [
    # Between brackets, a comma separates the ends of an interval or the members of a set.
    (
        r"((?:[(\[]|\\\{).*(?:[)\]]|\\\}))|(?<![\d.])(?<!\d[, ])[1-9]\d{0,2}([, ])\d{3}(?:\2\d{3})*(?!,?\d)",
        lambda match: match[1] or match[0].replace(match[2], ""),
    ),
    (r"(?<![\d.])(\d*)\.(\d*) ?\\(?:overline|bar) ?\{(\d+)\}", _repeating),
    (r"(?<![\w.^])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
    (r"(\\frac ?\d) (?=\d)", r"\1"),
    # math-verify takes any two numbers side by side for a mixed number, and adds them.
    (r"(?<![\w.^])(\d+) (?=\d)", r"\1, "),
    (r"(?<=[\d)]) ?(?=\((?:[\d./ ]+|\\frac\{\d+\}\{\d+\})\))", r"\\times "),
    (r"^-?[\d.]+(?: ?= ?-?[\d.]+)+$", lambda match: match[0].replace("=", ", ")),
    (r"(\\frac|\\sqrt|\^) ?(\\pi|-?\d+\.\d+|-\d+)", r"\1{\2}"),
    (r"(?<=[\dA-F])_\{(\d+)\}", r"_\1"),
]


def plain_text(text: str) -> str:
    """`text` without special tokens and Markdown's emphasis, and with ASCII or LaTeX for Unicode's digits and signs."""
    return _rewrite(text if text.isascii() else _rewrite(text, _UNICODE).translate(_SYMBOLS), _MARKUP)


def standard(answer: str) -> str:
    r"""`answer` without what only lays it out: `$1{,}200\,\text{km}$.` is `1200 km`."""
    # Twice, for a command inside another.
    return _rewrite(answer, _LAYOUT + _LAYOUT[2:] + _NUMBERS)


def _rewrite(text: str, rules: Rules) -> str:
    for pattern, replacement in rules:
        text = re.sub(pattern, replacement, text)
    return text
