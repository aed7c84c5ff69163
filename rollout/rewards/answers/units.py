"""The words after a number: those that name a unit, and those that change the number."""

import re
from typing import NamedTuple

SCALES = {"hundred": 2, "thousand": 3, "lakh": 5, "million": 6, "crore": 7, "billion": 9, "trillion": 12}
SCALES |= {"万": 4, "亿": 8}
DOUBT = r"\b(?:or|not|maybe|perhaps|possibly|probably|either|alternatively)\b|或"
ARITHMETIC = (
    r"(?:plus|minus|pi|sqrt|sin|cos|tan|log|exp|factorial|squared|cubed|halves|thirds|fourths|fifths|[a-z]+illion"
    r"|(?:ten|hundred|thousand|[a-z]+illion)ths?)\b"
)
_NUMBER_WORDS = r"\b(?:zero|one|two|three|four|five|six|seven|eight|nine|ten|half)\b"

# Each measure's symbol, with its other spellings. Two answers disagree if they name different ones.
_MEASURES = {
    "mm": "millimet(?:er|re)s?",
    "cm": "centimet(?:er|re)s?",
    "m": "met(?:er|re)s?",
    "km": "kilomet(?:er|re)s?",
    "in": "inch(?:es)?",
    "ft": "f(?:oo|ee)t",
    "yd": "yards?",
    "mi": "miles?|mph",
    "mg": "milligrams?",
    "g": "grams?",
    "kg": "kilograms?",
    "oz": "ounces?",
    "lb": "lbs|pounds?",
    "mL": "ml|millilit(?:er|re)s?",
    "L": "l|lit(?:er|re)s?",
    "gal": "gallons?",
    "s": "sec(?:ond)?s?",
    "min": "min(?:ute)?s?",
    "h": "h(?:ou)?rs?",
    "day": "days",
    "week": "weeks",
    "month": "months",
    "yr": "years?",
    "am": "AM",
    "pm": "PM",
    "deg": "degrees?",
    "rad": "radians?",
    "cent": "cents",
    "USD": "dollars?",
}
_SYMBOL = (
    rf"(?:{'|'.join(_MEASURES)}|[kMGmn]?(?:[NJVWAKl]|Hz|Pa|eV)|[nμ][msg]|[kMGT][bB]|mph|hr|sq|ml|[AP]M|st|nd|rd|th)\b"
)
# A letter that touches a number is a variable, and so are two letters that are no symbol: 2m, 3 xy.
_UNIT = re.compile(
    rf"(?:(?<=[\d}})%])|(?<=\\pi)(?= ))"
    rf"(?: \(?(?:{_SYMBOL}|(?!abc|xyz)[a-z]{{3}}|[A-Z][A-Za-z]{{2}})|(?=\w\w){_SYMBOL}|/(?=[a-z]{{3}})"
    r"| ?[\u4e00-\u9fff])(?:[^\W\d_]|[ ./()'-]|\\cdot|\^\{?-?[123]\}?)*$"
)


class Quantity(NamedTuple):
    """An answer, split into its value and what that counts."""

    value: str
    measure: str = ""
    """A key of `_MEASURES`, or nothing if the unit is none of them."""


def quantity(answer: str) -> Quantity:
    """Split an answer in standard spelling: `1.5 million miles` is 1.5e6 of `mi`."""
    if scaled := re.fullmatch(rf"(?i)(-?[\d.]+)((?: ?(?:{'|'.join(SCALES)})s?(?![a-z]))+)(.*)", answer):
        exponent = sum(SCALES[word] for word in re.findall("|".join(SCALES), scaled[2].lower()))
        answer = f"{scaled[1]}e{exponent}{scaled[3]}"
    unit = _UNIT.search(answer)
    if not unit or re.search(rf"(?i)^\W*{ARITHMETIC}|{DOUBT}|{_NUMBER_WORDS}|{'|'.join(SCALES)}", unit[0]):
        return Quantity(answer)
    words = re.findall(r"[A-Za-z]+", unit[0])
    named = (key for word in words for key, others in _MEASURES.items() if re.fullmatch(f"{key}|{others}", word))
    return Quantity(answer[: unit.start()], next(named, ""))
