"""Which worker takes which role. Pure decisions about records of workers."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from dataflow.errors import ClusterError

GENERATOR, TRAINER, EVALUATOR = ROLES = ("generator", "trainer", "evaluator")


@dataclass(frozen=True)
class Spec:
    """A worker to start. With no roles it may take any."""

    name: str
    roles: tuple[str, ...] = ()
    gpus: tuple[str, ...] = ()

    @property
    def resources(self) -> dict[str, int]:
        return dict.fromkeys(self.roles, 1) | ({"GPU": len(self.gpus)} if self.gpus else {})


@dataclass(frozen=True)
class Worker(Spec):
    """A worker of a cluster."""

    address: str = ""
    host: str = ""
    pid: int = 0
    cores: int = 1

    def may(self, role: str) -> bool:
        return not self.roles or role in self.roles

    def __str__(self) -> str:
        return f"{self.name} ({self.address})" if self.name != self.address else self.name


@dataclass(frozen=True)
class Needs:
    """How many workers each role wants. None leaves it to the layout."""

    generators: int | None = None
    trainers: int | None = None
    evaluators: int | None = 0
    gpus_per_generator: int = 1
    overlap: bool | None = None
    """Whether generating and training must run at the same time. None means wherever they have their own devices."""

    def __str__(self) -> str:
        counts = {"generator": self.generators, "trainer rank": self.trainers, "evaluator": self.evaluators}
        asked = ", ".join(f"{'at least 1' if n is None else n} {role}(s)" for role, n in counts.items() if n != 0)
        wide = f", {self.gpus_per_generator} GPUs to a generator" if self.gpus_per_generator > 1 else ""
        return asked.replace(", at least 1 evaluator(s)", "") + wide + (", not sharing" if self.overlap else "")


@dataclass
class Layout:
    roles: dict[str, list[Worker]] = field(default_factory=dict)
    overlap: bool = False

    @property
    def shared(self) -> bool:
        """Whether a generator and a trainer rank live on one worker."""
        return bool(set(self.roles[GENERATOR]) & set(self.roles[TRAINER]))

    def threads(self, role: str, worker: Worker) -> int:
        """The cores of the worker's machine, divided among those that work there at the same time."""
        together = ROLES if self.overlap else (role,)
        busy = sum(other.host == worker.host for name in together for other in self.roles[name])
        return max(1, worker.cores // max(1, busy))

    def __str__(self) -> str:
        parts = []
        for role, workers in self.roles.items():
            if workers:
                where = Counter(f"{w.host} GPU {'+'.join(gpu[:12] for gpu in w.gpus)}" for w in workers if w.gpus)
                where += Counter(f"{w.host} CPU" for w in workers if not w.gpus)
                hosts = len({w.host for w in workers})
                places = ", ".join(where) if len(where) <= 4 else f"{len(where)} devices of {hosts} machine(s)"
                parts.append(f"{len(workers)} {role}{'s' * (len(workers) > 1)} on {places}")
        both = self.roles[GENERATOR] and self.roles[TRAINER]
        return "; ".join(parts) + ("" if not both else "; overlapping" if self.overlap else "; taking turns")


def _counts(needs: Needs, slots: int, cost: int = 1) -> tuple[int, int, int]:
    """Split `slots` among generators, trainer ranks and evaluators. A generator or evaluator takes `cost` of them."""
    generators, trainers, evaluators = needs.generators, needs.trainers, needs.evaluators
    if evaluators is None:
        spare = slots - (cost if generators is None else generators * cost) - (1 if trainers is None else trainers)
        chosen = generators is not None and trainers is not None
        evaluators = int(spare >= cost and (chosen or slots >= 8 * cost))
    slots -= evaluators * cost
    if trainers is None:
        # Half the devices each, with the odd one generating, since that is the slower half of most steps.
        half = slots - max(1, -(-slots // 2) // cost) * cost
        trainers = max(1, half if generators is None else slots - generators * cost)
    if generators is None:
        generators = max(1, (slots - trainers) // cost)
    return generators, trainers, evaluators


def local_specs(needs: Needs, gpus: Sequence[str]) -> list[Spec]:
    """The workers to start on a machine with `gpus`."""
    width = needs.gpus_per_generator if gpus else 1
    generators, trainers, evaluators = _counts(needs, len(gpus) or 1, width)
    if gpus:
        over = (generators + evaluators) * width + trainers - len(gpus)
        shared = max(0, over)
        if shared > min(generators, trainers) or (shared and (needs.overlap or width > 1)):
            raise ClusterError(f"asked for {needs}, and found {len(gpus)} GPU(s): {', '.join(gpus)}")
    else:
        shared = int(generators == trainers == 1 and not needs.overlap)
    wanted: list[tuple[str, ...]] = [(GENERATOR, TRAINER)] * shared + [(TRAINER,)] * (trainers - shared)
    wanted += [(GENERATOR,)] * (generators - shared) + [(EVALUATOR,)] * evaluators
    specs, free = [], list(gpus)
    for index, roles in enumerate(wanted):
        count = 1 if TRAINER in roles else width
        own, free = tuple(free[:count]), free[count:]
        specs.append(Spec(worker_name(roles, own, wanted[:index].count(roles)), roles, own))
    return specs


def worker_name(roles: Sequence[str], gpus: Sequence[str], number: int) -> str:
    device = "gpu" + "+".join(gpu.removeprefix("GPU")[:9] for gpu in gpus) if gpus else "cpu"
    return f"{'+'.join(roles) or 'worker'}-{number}-{device}"


def claim_gpus(worker: Worker, wanted: int, others: Sequence[Worker]) -> Worker:
    """Narrow a worker that sees more GPUs than it was annotated with to some that `others` have not claimed."""
    if len(worker.gpus) <= max(wanted, 1):
        return worker
    taken = {gpu for other in others if other.host == worker.host for gpu in other.gpus}
    return replace(worker, gpus=tuple(gpu for gpu in worker.gpus if gpu not in taken)[: max(wanted, 1)])


def usable(workers: Sequence[Worker]) -> list[Worker]:
    """Where some workers have GPUs, the others would only hold them up."""
    return [worker for worker in workers if worker.gpus] or list(workers)


def trainer_order(workers: Sequence[Worker], count: int) -> list[Worker]:
    """Candidates for trainer ranks, best first: annotated ones, then as few machines as will hold `count`."""
    # torch.distributed allows one rank in a process, and NCCL one on a GPU.
    able = list(
        {(w.host, w.gpus or w.pid): w for w in reversed(workers) if w.may(TRAINER) and len(w.gpus) <= 1}.values()
    )[::-1]
    sizes = Counter(worker.host for worker in able)
    return sorted(able, key=lambda w: (not w.roles, w.may(GENERATOR), -min(sizes[w.host], count), w.host))


def place(needs: Needs, found: Sequence[Worker]) -> Layout:
    """Give roles to workers, or say why they do not fit."""
    workers = usable(found)
    only = Counter(worker.roles[0] for worker in workers if len(worker.roles) == 1)
    engines = [worker for worker in workers if len(worker.gpus) in (0, needs.gpus_per_generator)]
    evaluating = [worker for worker in engines if worker.roles == (EVALUATOR,)]
    asked = replace(
        needs,
        trainers=(only[TRAINER] or None) if needs.trainers is None else needs.trainers,
        evaluators=(len(evaluating) or None) if needs.evaluators is None else needs.evaluators,
    )
    _, trainers, evaluators = _counts(asked, len(workers))
    candidates = trainer_order(workers, trainers)
    if needs.trainers is None:
        trainers = max(1, min(trainers, len(candidates)))
    ranks = candidates[:trainers]
    evaluating += [worker for worker in reversed(engines) if not worker.roles and worker not in ranks]
    evaluating = evaluating[:evaluators]
    free = [worker for worker in engines if worker.may(GENERATOR) and worker not in ranks + evaluating]
    generators = max(1, len(free)) if needs.generators is None else needs.generators
    # On a CPU, two threads of one worker can overlap. On a GPU, each role needs all the memory in its turn.
    if not needs.overlap or (len(workers) == 1 and not workers[0].gpus):
        free += [worker for worker in ranks if worker in engines and worker.may(GENERATOR)]
    if len(ranks) < trainers or len(free) < generators or len(evaluating) < (needs.evaluators or 0):
        kinds = Counter(f"{len(w.gpus) or 'no'} GPU, {' or '.join(w.roles) or 'any role'}" for w in found)
        listed = "; ".join(f"{count} with {kind}" for kind, count in kinds.items())
        raise ClusterError(f"asked for {needs}, and found {len(found)} free worker(s){listed and ': '}{listed}")
    layout = Layout({GENERATOR: free[:generators], TRAINER: ranks, EVALUATOR: evaluating})
    devices = {(worker.host, worker.gpus) for worker in layout.roles[GENERATOR] + ranks}
    layout.overlap = (len(devices) > 1 and not layout.shared) if needs.overlap is None else needs.overlap
    return layout
