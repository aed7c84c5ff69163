"""Users' and models' text on its way to a terminal."""

import re

# Control characters other than newline and tab, and those that reorder a line.
_ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    """`text` with whatever a terminal would act on spelled out."""
    return _ACTIVE.sub(lambda match: ascii(match[0])[1:-1], text)
