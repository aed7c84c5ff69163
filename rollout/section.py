"""The base of every config section."""

import shlex
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict

Command = Annotated[list[str], BeforeValidator(lambda given: shlex.split(given) if isinstance(given, str) else given)]
"""A program and its arguments. One string is divided as a shell would divide it."""


class Section(BaseModel):
    """Refuses unknown keys, NaN and infinity. A field's docstring is its help text."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)
