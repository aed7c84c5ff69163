"""The object that lives on each of the trainer's workers."""

import asyncio
import math
import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from datetime import timedelta
from typing import Any, Literal, TypeVar

import psutil
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from rollout.engines import LOADING
from rollout.model.loading import device_for
from rollout.model.source import starting_folder
from storage import tensors
from storage.dumps import recorder
from storage.events import Execution, Saved
from storage.folder import File, Folder
from storage.plan import Plan
from training.config.keys import TensorsConfig
from training.trainer import export, probes
from training.trainer.messages import PolicySetup, Result
from training.trainer.offloading import Offloaded
from training.trainer.optimiser import INDEX, Optimiser, shard_name
from training.trainer.policy import Policy, local
from training.trainer.publishing import Publisher
from training.trainer.step import Step, rehearse

T = TypeVar("T")


class Rank:
    """Owns one process's place in the process group, its shard of the policy and its optimiser."""

    def __init__(
        self, setup: PolicySetup, rank: int, ranks: int, ip: str, gpus: tuple[str, ...], threads: int, timeout: float
    ) -> None:
        self._setup, self._rank, self._ranks, self._ip = setup, rank, ranks, ip
        self._device, self._timeout = device_for(gpus), timedelta(seconds=timeout)
        with LOADING:
            self._folder = str(starting_folder(setup.model, setup.revision))
        self._stack = ExitStack()
        self._stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        self._interrupted = threading.Event()
        self._store: Any = None
        self._reference: Policy | None = None
        self._packing: str | None = None
        self._staged: dict[str, export.Staged] = {}

    def listen(self) -> tuple[str, int]:
        """On rank 0: where the ranks meet. The socket is ours, because torch's own would listen on every interface."""
        server = socket.create_server((self._ip, 0))
        port = server.getsockname()[1]
        self._store = dist.TCPStore(
            self._ip, port, is_master=True, wait_for_workers=False, master_listen_fd=server.detach()
        )
        return self._ip, port

    def memory(self) -> int:
        """The bytes of this rank's GPU, or 0."""
        return torch.cuda.get_device_properties(self._device).total_memory if self._device.type == "cuda" else 0

    def join(self, ip: str, port: int, watched: list[str], replicas: int = 1) -> str | None:
        """Form the process group and load the starting model. Returns why it gets plain rows, if it does."""
        store = self._store or dist.TCPStore(ip, port, timeout=self._timeout)
        store.add("joined", 1)
        # Not left to the process group, whose wait for a rank that has died could not be interrupted.
        while store.add("joined", 0) < self._ranks:
            self._interrupted.wait(0.02)
            self._check()
        on_gpu = self._device.type == "cuda"
        if on_gpu:
            torch.cuda.set_device(self._device)
        own = [name for name, found in psutil.net_if_addrs().items() if any(a.address == self._ip for a in found)]
        names = ["GLOO_SOCKET_IFNAME"] + ["NCCL_SOCKET_IFNAME"] * (self._ip == "127.0.0.1")
        for name in (name for name in names if own and name not in os.environ):
            os.environ[name] = own[0]
            self._stack.callback(os.environ.pop, name, None)
        backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
        dist.init_process_group(backend, store=store, rank=self._rank, world_size=self._ranks, timeout=self._timeout)
        self._stack.callback(dist.destroy_process_group)
        sizes = ({"replicate": replicas} if replicas > 1 else {}) | {"shard": self._ranks // replicas}
        self._mesh = init_device_mesh(self._device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        with LOADING:
            self._policy = Policy(self._folder, self._setup, self._mesh, self._device)
        self._optimiser = Optimiser(self._policy.trainable, self._device, self._policy.shards)
        self.module, self.publisher = self._policy.module, Publisher(self._policy)
        self._stack.callback(self.publisher.close)
        probes.check_names(self.module, watched)
        return self._policy.trees.why_not

    def try_row(self, length: int, with_reference: bool) -> None:
        """Raise if there is no memory to train a row of `length` tokens. This changes nothing."""
        with self._starting_model() if with_reference else nullcontext():
            pass
        rehearse(self._policy, length)
        self._optimiser.clear()

    def sleep(self) -> None:
        """Move the weights and moments to host memory, and leave the device to a generator until `wake`."""
        policies = [self._policy, *filter(None, [self._reference])]
        weights = [local(parameter.detach()) for policy in policies for parameter in policy.parameters.values()]
        held = [*weights, *self._optimiser.shards().values()]
        self._offloaded = Offloaded(tensor for tensor in held if tensor.device.type == self._device.type)

    def wake(self) -> None:
        self._offloaded.restore()

    def restore(self, folder: Folder, checkpoint: Saved) -> None:
        self._optimiser.load(folder, checkpoint)

    def train(
        self, folder: Folder, file: File, execution: Execution, track: TensorsConfig, zipped: bool = False
    ) -> Result | None:
        step, plan = self._begin(folder, file, execution)
        watched = track.modules if track.enabled and plan.step in track.steps else []
        with self._dumps(folder, track, plan.step):
            applied = step.run(self._optimiser, self._starting_model, watch=lambda: self._watch(watched))
        held_out = {
            name: Step(self._policy, own, folder, execution, self._check).total_loss()
            for name, own in plan.held_out.items()
        }
        everyone: list[Any] | None = [None] * self._ranks if self._rank == 0 else None
        dist.gather_object((step.observed, held_out), everyone)
        if everyone is None:
            return None
        metrics, arrays = step.summarise([observed for observed, _ in everyone])
        files = tensors.write_step(folder, plan.step, arrays, zipped)
        totals = {name: sum(own[name] for _, own in everyone) for name in held_out}
        return Result(applied, all(map(math.isfinite, step.norms)), metrics, files, totals)

    def prepare(self, work: Callable[[], T] | None) -> T | None:
        """Do this rank's share of some work on the store."""
        return work() if work else None

    def roll_forward(self, folder: Folder, file: File, execution: Execution, applied: list[bool]) -> None:
        """Take a step again, as its outcome says it was taken."""
        self._begin(folder, file, execution)[0].run(self._optimiser, self._starting_model, only=applied)

    def save(self, folder: Folder, what: Literal["checkpoint", "model"], path: str) -> None:
        """Write the state as it is now. Training may go on while `seal` makes it durable."""
        if what == "model":
            self._staged[path] = export.write_model(self._policy, folder, path)
            return
        staged: export.Staged = {}
        if self._rank < self._policy.shards:
            staged |= export.save_tensors(self._optimiser.shards(), folder, f"{path}/{shard_name(self._rank)}")
        if self._rank == 0:
            staged[f"{path}/{INDEX}"] = folder.stage(f"{path}/{INDEX}")
            staged[f"{path}/{INDEX}"].write_bytes(self._optimiser.index())
        self._staged[path] = staged

    async def seal(self, folder: Folder, path: str) -> list[File]:
        return [await asyncio.to_thread(folder.seal, local, name) for name, local in self._staged.pop(path).items()]

    def interrupt(self) -> None:
        self._interrupted.set()

    def close(self) -> None:
        self._stack.close()
        if self._device.type == "cuda":
            # torch allows a function only a few compilations, and this worker may go on to serve other models.
            torch.compiler.reset()
        vars(self).clear()
        torch.cuda.empty_cache()

    def _check(self) -> None:
        if self._interrupted.is_set():
            raise InterruptedError("the trainer is being closed")

    def _begin(self, folder: Folder, file: File, execution: Execution) -> tuple[Step, Plan]:
        torch.set_num_threads(execution.threads)
        plan, self._packing = Plan.read(folder, file), execution.packing
        self._policy.pack_as(execution.packing)
        return Step(self._policy, plan, folder, execution, self._check), plan

    @contextmanager
    def _starting_model(self) -> Iterator[Policy]:
        if self._policy.lora:
            with self._policy.without_adapter():
                yield self._policy
            return
        if self._reference is None:
            setup = replace(self._setup, activation_checkpointing=False)
            with LOADING:
                self._reference = Policy(self._folder, setup, self._mesh, self._device, frozen=True)
        self._reference.pack_as(self._packing)
        yield self._reference

    @contextmanager
    def _dumps(self, folder: Folder, track: TensorsConfig, step: int) -> Iterator[None]:
        recorder.configure(
            f"{folder.url}/{recorder.IN_RUN}" if track.enabled else None, "trainer", self._rank, track.verbose
        )
        recorder.set_step(step)
        try:
            yield
            recorder.flush()
        finally:
            recorder.configure(None)

    @contextmanager
    def _watch(self, modules: list[str]) -> Iterator[None]:
        with probes.probe(self.module, modules) if modules else nullcontext():
            yield
        if modules:
            probes.dump_gradients(self.module, modules)
