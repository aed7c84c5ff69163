"""Which worker takes which role. Pure decisions about records of workers."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from dataflow.errors import ClusterError

GENERATOR, TRAINER, TEACHER, EVALUATOR, EPISODES = "generator", "trainer", "teacher", "evaluator", "episodes"


@dataclass(frozen=True)
class Role:
    """What placement has to know about a kind of work."""

    noun: str
    """What a message calls one of its workers."""
    has_engine: bool
    """Whether each of its workers spans `Needs.gpus_per_engine` GPUs. Otherwise it takes one."""
    has_device: bool = True
    """If not, its workers have no GPU, and take no part in the division of the devices."""


ROLES = {
    GENERATOR: Role("generator", has_engine=True),
    TRAINER: Role("trainer rank", has_engine=False),
    TEACHER: Role("teacher", has_engine=True),
    EVALUATOR: Role("evaluator", has_engine=True),
    EPISODES: Role("episode worker", has_engine=False, has_device=False),
}
MAIN_ROLES = (GENERATOR, TRAINER)
"""These two may take turns on a worker. Any other is a side role: it gets workers of its own, and they get the rest.

A teacher that is wanted and gets none is a guest on the generators' workers, and takes turns with them.
"""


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
    uuids: tuple[str, ...] = ()
    """Those of `gpus`, which are only this worker's own names for them."""
    thread_limit: int | None = None

    @property
    def gpu_ids(self) -> tuple[str, ...]:
        """Equal for two workers exactly where they have the same GPU. A worker that is only planned has no UUIDs."""
        return self.uuids or tuple(f"{self.host}/{gpu}" for gpu in self.gpus)

    def shares_gpu(self, other: "Worker") -> bool:
        return not set(self.gpu_ids).isdisjoint(other.gpu_ids)

    def may(self, role: str) -> bool:
        return not self.roles or role in self.roles

    def __str__(self) -> str:
        return f"{self.name} ({self.address})" if self.name != self.address else self.name


@dataclass(frozen=True)
class Needs:
    """What a run asks of a cluster."""

    counts: Mapping[str, int | None]
    """How many workers each role wants. A role that is left out wants none.

    None leaves it to the layout. A main role then gets about half the devices, and a side role one that is to spare.
    """
    gpus_per_engine: int = 1
    overlap: bool | None = None
    """Whether generating and training must run at the same time. None means wherever they have their own devices."""
    gpus_per_teacher: int | None = None
    """If not as many as for a generator."""
    movable: bool = False
    """Whether a worker that is started for one main role may later take the other."""

    def count(self, role: str) -> int | None:
        return self.counts.get(role, 0)

    def width(self, role: str) -> int:
        """How many GPUs a worker of `role` takes."""
        if role == TEACHER and self.gpus_per_teacher:
            return self.gpus_per_teacher
        return self.gpus_per_engine if ROLES[role].has_engine else int(ROLES[role].has_device)

    def __str__(self) -> str:
        parts = []
        for name, role in ROLES.items():
            if count := self.count(name):
                parts.append(f"{count} {role.noun}(s)")
            elif count is None and name in MAIN_ROLES:
                parts.append(f"at least 1 {role.noun}(s)")
        wide = f", {self.gpus_per_engine} GPUs to a generator" if self.gpus_per_engine > 1 else ""
        return ", ".join(parts) + wide + (", not sharing" if self.overlap else "")


@dataclass(frozen=True)
class Layout:
    """The workers that each role began with. It has an entry for every role."""

    roles: dict[str, list[Worker]]
    overlap: bool = False
    """Whether generating and training run at the same time."""

    def takes_turns(self, role: str) -> bool:
        """Whether `role` has a worker on which another role works too."""
        return any(not set(self.roles[role]).isdisjoint(self.roles[other]) for other in self.roles if other != role)

    @property
    def shared(self) -> bool:
        """Whether a generator and a trainer rank live on one worker."""
        return not set(self.roles[GENERATOR]).isdisjoint(self.roles[TRAINER])

    def may_share_with(self, role: str) -> set[str]:
        """The other roles that a new worker of `role` may have."""
        main = set(MAIN_ROLES) if self.shared else {GENERATOR}
        together = main | {TEACHER} if self.takes_turns(TEACHER) else main
        return together - {role} if role in together else set()

    def threads(self, role: str, worker: Worker) -> int:
        """The cores of the worker's machine, divided among those that work there at the same time, up to its limit."""
        together = list(self.roles) if self.overlap else [role]
        busy = sum(other.host == worker.host for name in together for other in self.roles[name])
        share = max(1, worker.cores // max(1, busy))
        return min(share, worker.thread_limit or share)

    def __str__(self) -> str:
        parts = [
            f"{len(workers)} {role if ROLES[role].has_device else ROLES[role].noun}{'s' * (len(workers) > 1)} "
            f"on {_devices(workers)}"
            for role, workers in self.roles.items()
            if workers
        ]
        if all(self.roles[role] for role in MAIN_ROLES):
            parts.append("overlapping" if self.overlap else "taking turns")
        return "; ".join(parts)


def _devices(workers: Sequence[Worker]) -> str:
    gpus = [f"{w.host} GPU {'+'.join(gpu[:12] for gpu in w.uuids or w.gpus)}" for w in workers if w.gpus]
    names = dict.fromkeys(gpus + [f"{w.host} CPU" for w in workers if not w.gpus])
    if len(names) <= 4:
        return ", ".join(names)
    return f"{len(names)} devices of {len({worker.host for worker in workers})} machine(s)"


def _side_roles() -> list[str]:
    return [role for role in ROLES if role not in MAIN_ROLES]


def _divide(needs: Needs, devices: int) -> dict[str, int]:
    """How many workers each role gets of `devices`. That may be more than fit, which is for the caller to find."""
    counts = {role: count for role in ROLES if (count := needs.count(role)) is not None}

    def left() -> int:
        return devices - sum(count * needs.width(role) for role, count in counts.items())

    undecided = [role for role in MAIN_ROLES if role not in counts]
    for role in _side_roles():
        if role not in counts:
            spare = left() - sum(map(needs.width, undecided)) >= needs.width(role)
            # A main role that would use the device gives it up only where it is at most an eighth of them all.
            wanted = ROLES[role].has_device and (not undecided or devices >= 8 * needs.width(role))
            counts[role] = int(spare and wanted)
    width = needs.width(GENERATOR)
    if TRAINER not in counts:
        # Half the devices each, with the odd one generating, since that is the slower half of most steps.
        generating = 0 if GENERATOR in counts else max(1, math.ceil(left() / 2) // width) * width
        counts[TRAINER] = max(1, left() - generating)
    if GENERATOR not in counts:
        counts[GENERATOR] = max(1, left() // width)
    return counts


def local_specs(needs: Needs, gpus: Sequence[str]) -> list[Spec]:
    """The workers to start on a machine with `gpus`."""
    if gpus:
        counts = _divide(needs, len(gpus))
        shared = max(0, sum(count * needs.width(role) for role, count in counts.items()) - len(gpus))
        may_share = 0 if needs.overlap or needs.gpus_per_engine > 1 else min(counts[role] for role in MAIN_ROLES)
        if shared > may_share:
            raise ClusterError(f"asked for {needs}, and found {len(gpus)} GPU(s): {', '.join(gpus)}")
    else:
        counts = _divide(replace(needs, gpus_per_engine=1, gpus_per_teacher=None), 1)
        shared = int(counts[GENERATOR] == counts[TRAINER] == 1 and not needs.overlap)
    workers: dict[tuple[str, ...], int] = {MAIN_ROLES: shared}
    workers |= {(role,): counts[role] - shared for role in (TRAINER, GENERATOR)}
    if needs.movable and needs.gpus_per_engine == 1:
        workers = {MAIN_ROLES: sum(workers.values())}
    workers |= {(role,): counts[role] for role in _side_roles()}
    specs, free = [], iter(gpus)
    for roles, count in workers.items():
        for number in range(count):
            own = tuple(islice(free, needs.width(roles[0])))
            specs.append(Spec(worker_name(roles, own, number), roles, own))
    return specs


def worker_name(roles: Sequence[str], gpus: Sequence[str], number: int) -> str:
    device = "gpu" + "+".join(gpu.removeprefix("GPU")[:9] for gpu in gpus) if gpus else "cpu"
    return f"{'+'.join(roles) or 'worker'}-{number}-{device}"


def claim_gpus(worker: Worker, wanted: int, others: Sequence[Worker]) -> Worker:
    """Narrow a worker that sees more GPUs than it was annotated with to some that `others` have not claimed."""
    if len(worker.gpus) <= max(wanted, 1):
        return worker
    taken = {gpu for other in others for gpu in other.gpu_ids}
    free = [index for index, gpu in enumerate(worker.gpu_ids) if gpu not in taken][: max(wanted, 1)]
    uuids = tuple(worker.uuids[index] for index in free) if worker.uuids else ()
    return replace(worker, gpus=tuple(worker.gpus[index] for index in free), uuids=uuids)


def usable(workers: Sequence[Worker], role: str = GENERATOR) -> list[Worker]:
    """Where some workers have GPUs, the others would only hold up a role that computes."""
    if not ROLES[role].has_device:
        return [worker for worker in workers if not worker.gpus and worker.may(role)]
    workers = [w for w in workers if any(w.may(name) for name, other in ROLES.items() if other.has_device)]
    return [worker for worker in workers if worker.gpus] or list(workers)


def trainer_order(workers: Sequence[Worker], count: int) -> list[Worker]:
    """Candidates for trainer ranks, best first: annotated ones, then as few machines as will hold `count`."""
    # torch.distributed allows one rank in a process, and NCCL one on a GPU.
    able = list(
        {w.gpu_ids or (w.host, w.pid): w for w in reversed(workers) if w.may(TRAINER) and len(w.gpus) <= 1}.values()
    )[::-1]
    sizes = Counter(worker.host for worker in able)
    return sorted(able, key=lambda w: (not w.roles, w.may(GENERATOR), -min(sizes[w.host], count), w.host))


def assign_roles(needs: Needs, found: Sequence[Worker]) -> Layout:
    """Give roles to workers, or say why they do not fit. The trainer chooses first, and generators take the rest."""
    roles = {name: _without_devices(name, needs, found) for name, role in ROLES.items() if not role.has_device}
    workers = usable([worker for worker in found if not any(worker in own for own in roles.values())])
    counts = _divide(_as_annotated(needs, workers), len(workers))
    roles[TRAINER] = ranks = trainer_order(workers, counts[TRAINER])[: counts[TRAINER]]

    def unassigned(role: str) -> list[Worker]:
        taken = {worker for own in roles.values() for worker in own}
        return [worker for worker in workers if _suits(worker, role, needs) and worker not in taken]

    for role in [role for role in _side_roles() if role not in roles]:
        free = unassigned(role)
        annotated, unannotated = [w for w in free if w.roles == (role,)], [w for w in reversed(free) if not w.roles]
        roles[role] = (annotated + unannotated)[: counts[role]]

    free, wanted = unassigned(GENERATOR), needs.count(GENERATOR)
    count = max(1, len(free)) if wanted is None else wanted
    # On a CPU, two threads of one worker can overlap. On a GPU, each role needs all the memory in its turn.
    if not needs.overlap or (len(workers) == 1 and not workers[0].gpus):
        free += [worker for worker in ranks if _suits(worker, GENERATOR, needs)]
    roles[GENERATOR] = free[:count]

    if any(len(roles[role]) < _fewest(needs, role) for role in ROLES):
        kinds = Counter(f"{len(w.gpus) or 'no'} GPU, {' or '.join(w.roles) or 'any role'}" for w in found)
        listed = "; ".join(f"{count} with {kind}" for kind, count in kinds.items())
        raise ClusterError(f"asked for {needs}, and found {len(found)} free worker(s){listed and ': '}{listed}")
    if has_guest := TEACHER in needs.counts and not roles[TEACHER]:
        roles[TEACHER] = list(roles[GENERATOR])
    layout = Layout({role: roles[role] for role in ROLES})
    devices = {worker.gpu_ids or worker.host for role in MAIN_ROLES for worker in roles[role]}
    apart = len(devices) > 1 and not layout.shared and not has_guest
    return replace(layout, overlap=apart if needs.overlap is None else needs.overlap)


def _without_devices(role: str, needs: Needs, found: Sequence[Worker]) -> list[Worker]:
    """With no count, it gets the workers that are annotated for it alone."""
    able, count = usable(found, role), needs.count(role)
    annotated = [worker for worker in able if worker.roles == (role,)]
    others = [worker for worker in reversed(able) if worker.roles != (role,)]
    return annotated if count is None else (annotated + others)[:count]


def _suits(worker: Worker, role: str, needs: Needs) -> bool:
    return worker.may(role) and len(worker.gpus) in (0, needs.width(role))


def _fewest(needs: Needs, role: str) -> int:
    count = needs.count(role)
    return int(role in MAIN_ROLES) if count is None else count


def _as_annotated(needs: Needs, workers: Sequence[Worker]) -> Needs:
    """`needs` in whole workers. A count that it leaves open is that of the workers annotated for that role alone."""
    annotated = {TRAINER: [worker for worker in workers if worker.roles == (TRAINER,)]}
    for role in _side_roles():
        annotated[role] = [worker for worker in workers if worker.roles == (role,) and _suits(worker, role, needs)]
    found = {role: len(own) for role, own in annotated.items() if own and needs.count(role) is None}
    return Needs({**needs.counts, **found})
