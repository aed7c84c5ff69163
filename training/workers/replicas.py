"""How many copies of the model the trainer's ranks hold: one for each machine where that fits, and otherwise one."""

import math
from collections import Counter
from collections.abc import Sequence

from dataflow.placement import Worker
from rollout.model.source import starting_folder
from storage.events import Execution
from training.inputs import Inputs
from training.sizing.replicas import choose_replicas, holds


class Replicas:
    """Owns that number. Shards exchange weights at every layer, and replicas only gradients, once in an update."""

    def __init__(self, inputs: Inputs, workers: Sequence[Worker], last: Execution | None) -> None:
        self._inputs, given = inputs, inputs.config.train.replicas
        self.wanted: int | None = None
        """None until `choose` is told how much memory the ranks have."""
        self.have_moved = False
        """Whether whole replicas have come or gone, so that even a lone one keeps its size."""
        if not given and last and last.ranks == len(workers):
            # Another layout would round differently when it rolls forward.
            self.wanted = last.replicas
        elif not given and len({worker.host for worker in workers}) == 1:
            self.wanted = 1
        elif given:
            self.choose(workers, None)

    def choose(self, workers: Sequence[Worker], memory: int | None) -> None:
        """`memory` is that of each GPU. Ranks without one are sharded over all."""
        inputs, counts = self._inputs, set(Counter(worker.host for worker in workers).values())
        # Replicas are all of one size.
        per_machine = counts.pop() if len(counts) == 1 else len(workers)
        folder, context = starting_folder(inputs.pins.model, inputs.pins.revision), inputs.chat.context_length
        self.wanted = choose_replicas(inputs.config, folder, context, len(workers), per_machine, memory)

    def fewest_ranks(self, ranks: int, memory: int) -> int:
        """Of GPUs with `memory`, if the present `ranks` are enough. A CPU's memory is its machine's."""
        inputs = self._inputs
        folder, context = starting_folder(inputs.pins.model, inputs.pins.revision), inputs.chat.context_length
        return next(
            (n for n in range(1, ranks) if not memory or holds(inputs.config, folder, context, n, memory)), ranks
        )

    def among(self, ranks: int) -> int:
        """How many there are to be, when the trainer may have lost some of its ranks."""
        return math.gcd(self.wanted or 1, ranks)

    def give_up(self) -> bool:
        """Out of memory: shard over all the ranks, unless the user has said otherwise. Says whether that is news."""
        if self._inputs.config.train.replicas or self.wanted == 1:
            return False
        self.wanted = 1
        return True


def by_machine(workers: Sequence[Worker]) -> list[Worker]:
    """With each machine's together, since consecutive ranks form a replica."""
    hosts = list(dict.fromkeys(worker.host for worker in workers))
    return sorted(workers, key=lambda worker: hosts.index(worker.host))
