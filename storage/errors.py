"""The two ways in which a command fails without a traceback."""


class InputError(ValueError):
    """Something that the user gave is wrong. The message names the file, row or key. Commands exit with 2."""


class RunError(RuntimeError):
    """A run could not go on. The message holds the cause. Commands exit with 1."""
