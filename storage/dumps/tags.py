"""What a dump is filed under. The recorder keeps the current tags, and the Zarr writer makes a path of them."""

from typing import NamedTuple


class Tags(NamedTuple):
    """Where dumps go, and who makes them at which step."""

    url: str | None
    """None if dumps are off."""
    verbose: bool
    step: int
    role: str
    rank: int | str
    attempt: str | None
    """Dumps replace those that another attempt left under the same step, role and rank. With None they add to them."""
