"""The devices that a run is sized for, and the layout that it would have on them."""

import importlib.util
from dataclasses import dataclass, replace

import psutil

from dataflow import devices, slurm
from dataflow.errors import ClusterError
from dataflow.placement import Layout, Needs, Worker, assign_roles, local_specs
from storage.errors import InputError
from training.sizing import GIB

MACHINE_GPUS = 8
DEFAULT_GPU_GIB = 80


@dataclass(frozen=True)
class Hardware:
    gpus: int
    gpu_bytes: int | None
    """The memory of each. None where there are only CPUs."""
    host_bytes: int | None = None
    """Known only of this machine."""
    has_vllm: bool = True

    @classmethod
    def of(cls, gpus: int | None, gpu_gib: float | None) -> "Hardware":
        """What is not given is as on this machine. GPUs that are given are elsewhere, on machines that have vLLM."""
        own = devices.visible_gpus()
        if gpus is None and gpu_gib is None and own:
            has_vllm = importlib.util.find_spec("vllm") is not None
            return cls(len(own), _memory(own), psutil.virtual_memory().total, has_vllm)
        if gpus == 0 and gpu_gib:
            raise InputError("--gpus 0 means the CPU, so it takes no --gpu-memory")
        if not (gpus or gpu_gib):
            return cls(0, None, psutil.virtual_memory().total)
        if gpus and gpus > MACHINE_GPUS and gpus % MACHINE_GPUS:
            raise InputError(f"--gpus {gpus}: over {MACHINE_GPUS}, give whole machines of {MACHINE_GPUS} GPUs")
        memory = int(gpu_gib * GIB) if gpu_gib else _memory(own) if own else DEFAULT_GPU_GIB * GIB
        return cls(gpus or len(own) or 1, memory)

    @property
    def machines(self) -> int:
        return 1 if self.host_bytes else max(1, self.gpus // MACHINE_GPUS)

    def lay_out(self, needs: Needs) -> Layout:
        """As `rollbook train` would on one machine, and `rollbook launch` on several."""
        try:
            if self.machines > 1:
                pools = slurm.divide(needs, self.machines, MACHINE_GPUS)
                workers = [worker for pool in pools for worker in pool.workers()]
            else:
                specs = local_specs(needs, [str(number) for number in range(self.gpus)])
                workers = [Worker(spec.name, spec.roles, spec.gpus) for spec in specs]
            return assign_roles(needs, [replace(worker, pid=pid) for pid, worker in enumerate(workers)])
        except ClusterError as error:
            raise InputError(str(error)) from None

    def __str__(self) -> str:
        if not self.gpu_bytes:
            return "this machine's CPU"
        where = f" in {self.machines} machines" if self.machines > 1 else ""
        return f"{self.gpus} GPU{'s' * (self.gpus > 1)} of {self.gpu_bytes / GIB:.3g} GiB{where}"


def _memory(gpus: tuple[str, ...]) -> int:
    if not (smallest := devices.least_memory(gpus)):
        raise InputError("nvidia-smi does not say how much memory this machine's GPUs have: give --gpu-memory")
    return smallest
