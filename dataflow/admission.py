"""How many more groups may start. A pure state machine: events in, a number out."""

from dataclasses import dataclass


@dataclass
class Admission:
    """There are (staleness + 1) x batch slots. A step's slots are freed once the generators hold its weights.

    Groups train in the order of admission, so none is trained more than `staleness` versions after it began.
    """

    batch: int
    staleness: int
    steps: int
    """How many steps are left to feed. Nothing starts that none of them would train."""
    max_running: int
    submitted: int = 0
    accepted: int = 0
    refunded: int = 0
    released: int = 0

    @property
    def running(self) -> int:
        return self.submitted - self.accepted

    def room(self) -> int:
        slots = min(self.released + self.staleness + 1, self.steps) * self.batch + self.refunded
        return min(slots - self.submitted, self.max_running - self.running)

    def submit(self) -> None:
        """A group starts."""
        assert self.room() > 0, "no slot is free"
        self.submitted += 1

    def accept(self, groups: int = 1) -> None:
        """Running groups have been stored."""
        assert groups <= self.running, "more groups finished than were running"
        self.accepted += groups

    def refund(self) -> None:
        """An accepted group will not count towards a step, so another may take its slot."""
        assert self.refunded < self.accepted, "only a finished group can give up its slot"
        self.refunded += 1

    def release(self) -> None:
        """The generators hold one more step's weights."""
        self.released += 1
