"""A whole run on some hardware: its layout, each role's peak, each machine's, and whatever does not fit."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from dataflow.placement import EPISODES, EVALUATOR, GENERATOR, TEACHER, TRAINER, Layout
from storage.errors import InputError
from training.config.keys import Config
from training.sizing import GIB, in_gib
from training.sizing.generator import GeneratorMemory, builtin_memory, memory_share, vllm_memory
from training.sizing.hardware import Hardware
from training.sizing.replicas import choose_replicas, usable
from training.sizing.shape import Shape, shape_of
from training.sizing.trainer import FLOAT32, RankMemory, itemsize, rank_memory

# The host memory of a process that holds no model yet, which is nearly all imported libraries.
DRIVER, SCORER, WORKER, GPU_WORKER = (int(gib * GIB) for gib in (0.5, 0.1, 0.5, 3))
ASLEEP = 2 * GIB
"""What stays on a GPU of a role that has made room for the other."""


@dataclass(frozen=True)
class Workload:
    """What the model's folder and the data say about a run's size."""

    folder: Path
    context: int
    prompt_tokens: int | None = None
    """Those of the longest prompt, if that is known."""
    eval_prompts: int = 0
    teacher: Path | None = None


@dataclass(frozen=True)
class Estimate:
    """Peaks are in bytes, for one GPU or, on a CPU, one process."""

    layout: Layout
    replicas: int
    row: int
    """The longest that the settings allow, in tokens."""
    engine: str | None
    """None if nothing generates."""
    trainer: int
    generator: int
    sequences: int
    """How many of the longest one generator's cache holds."""
    host: int
    """The host memory of the fullest machine."""
    shortfalls: list[str]
    teacher: int = 0

    @property
    def fits(self) -> bool:
        return not self.shortfalls


def estimate(config: Config, workload: Workload, hardware: Hardware) -> Estimate:
    """Raises InputError if the run could not start on `hardware`, however much memory that had."""
    shape, gpu, row = shape_of(workload.folder), hardware.gpu_bytes, config.longest_row(workload.context)
    evaluates = bool(config.data.eval or config.eval.command) and not config.eval.external
    layout = hardware.lay_out(config.needs(config.fresh_per_step > 0, evaluates))
    ranks, machines = len(layout.roles[TRAINER]), Counter(worker.host for worker in layout.roles[TRAINER])
    per_machine = ranks // len(machines) if len(set(machines.values())) == 1 else ranks
    replicas = choose_replicas(config, workload.folder, workload.context, ranks, per_machine, gpu)
    prompt = min(config.data.max_prompt_tokens, workload.prompt_tokens or row)
    rank = rank_memory(config.replace("data", max_prompt_tokens=prompt), shape, row, ranks // replicas, gpu)
    engine = _engine(config, shape, hardware) if layout.roles[GENERATOR] or layout.roles[EVALUATOR] else None
    generator = _generator(config, workload, hardware, layout, engine)
    teacher, hosts = _teacher(config, workload, hardware, row), _hosts(config, shape, layout, rank, generator, engine)
    for worker in layout.roles[TEACHER]:
        # On a GPU that it shares, it sleeps in host memory.
        asleep = teacher.weights * layout.takes_turns(TEACHER)
        hosts[worker.host] += GPU_WORKER + asleep if gpu else WORKER + teacher.peak
    host = max(hosts.values())
    shortfalls = list(_on_gpus(config, gpu, layout, rank, generator, engine)) if gpu else []
    if engine and not generator.sequences:
        shortfalls.append(
            f"A generator's cache has no room for one sequence of {row:,} tokens. Its weights take "
            f"{in_gib(generator.weights)}, and rollout.memory_share is {memory_share(config, bool(gpu))}."
        )
    if gpu and workload.teacher and (teacher.peak > gpu - GIB or not teacher.sequences):
        shortfalls.append(
            f"The teacher needs {in_gib(teacher.peak)} of each of its GPUs, {in_gib(teacher.weights)} of that for its "
            "weights. Raise teacher.tensor_parallel."
        )
    if hardware.host_bytes and host > hardware.host_bytes:
        shortfalls.append(f"The run needs {in_gib(host)} of this machine's {in_gib(hardware.host_bytes)}.")
    process = 0 if gpu else WORKER
    # To patch its machine's copy, a generator maps that and what it is patched from. The host counts only the copy.
    mapped = 0 if gpu or _hands_over(layout, engine) else 2 * _published(config, shape, on_gpu=False)
    return Estimate(
        layout=layout,
        replicas=replicas,
        row=row,
        engine=engine,
        trainer=process + rank.peak,
        generator=process + generator.peak + mapped if engine else 0,
        sequences=generator.sequences,
        host=host,
        shortfalls=shortfalls,
        teacher=teacher.peak and process + teacher.peak,
    )


def _engine(config: Config, shape: Shape, hardware: Hardware) -> str:
    """The engine that generators would use. Raises InputError for the settings that it would refuse."""
    engine, width = config.rollout.engine, config.rollout.tensor_parallel
    if engine == "auto":
        engine = "vllm" if hardware.gpus and hardware.has_vllm else "builtin"
    if width > 1 and engine != "vllm":
        raise InputError("rollout.tensor_parallel needs the vllm engine: install rollbook[vllm]")
    if shape.heads % width:
        raise InputError(f"rollout.tensor_parallel={width} does not divide the model's {shape.heads} attention heads")
    if engine == "vllm" and hardware.gpus and config.model.lora_rank and config.model.dtype == "float32":
        raise InputError("model.dtype: on a GPU, vLLM runs LoRA only in 16 bits; choose bfloat16")
    return engine


def _generator(
    config: Config, workload: Workload, hardware: Hardware, layout: Layout, engine: str | None
) -> GeneratorMemory:
    if not engine:
        return GeneratorMemory(0, 0, 0)
    rollout, shape, memory = config.rollout, shape_of(workload.folder), hardware.gpu_bytes or hardware.host_bytes or 0
    if (config.eval.max_new_tokens or 0) > rollout.max_new_tokens:
        config = config.replace("rollout", max_new_tokens=config.eval.max_new_tokens)
    row = length = config.longest_row(workload.context)
    if engine == "vllm":
        return vllm_memory(config, shape, row, memory, bool(hardware.gpus))
    if workload.prompt_tokens and rollout.single_turn:
        length = min(row, workload.prompt_tokens + config.rollout.max_new_tokens)
    steps = 1 + (layout.overlap if rollout.max_staleness is None else rollout.max_staleness)
    episodes = max(steps * config.fresh_per_step * rollout.group_size, workload.eval_prompts * config.eval.samples)
    each = min(rollout.max_concurrent, -(-episodes // len(layout.roles[GENERATOR] or layout.roles[EVALUATOR])))
    return builtin_memory(config, shape, row, memory, bool(hardware.gpus), each, length)


def _teacher(config: Config, workload: Workload, hardware: Hardware, row: int) -> GeneratorMemory:
    """It is a generator with other weights. The builtin engine holds no more for it than a prefill of two rows."""
    if not workload.teacher:
        return GeneratorMemory(0, 0, 0)
    width, shape = config.teacher.tensor_parallel or config.rollout.tensor_parallel, shape_of(workload.teacher)
    config = config.replace("rollout", tensor_parallel=width).replace("model", lora_rank=0)
    memory, on_gpu = hardware.gpu_bytes or hardware.host_bytes or 0, bool(hardware.gpus)
    if _engine(config, shape, hardware) == "vllm":
        return vllm_memory(config, shape, row, memory, on_gpu)
    return builtin_memory(config, shape, row, memory, on_gpu, 1, 2 * row)


def _on_gpus(
    config: Config, gpu: int, layout: Layout, rank: RankMemory, generator: GeneratorMemory, engine: str | None
) -> Iterator[str]:
    taken = ASLEEP * layout.shared
    if rank.peak > (room := usable(gpu) - taken):
        yield f"A trainer rank needs {in_gib(rank.peak)}, and can use {in_gib(max(0, room))} of its GPU."
    # vLLM's share already holds what CUDA takes.
    room = (gpu - GIB if engine == "vllm" else usable(gpu)) - taken
    if generator.sequences and generator.peak > room:
        yield f"A generator needs {in_gib(generator.peak)}, and can use {in_gib(max(0, room))} of its GPU."


def _published(config: Config, shape: Shape, on_gpu: bool) -> int:
    return itemsize(config, on_gpu) * shape.parameters * (config.fresh_per_step > 0 and not config.model.lora_rank)


def _hands_over(layout: Layout, engine: str | None) -> bool:
    engines = len(layout.roles[GENERATOR]) + len(layout.roles[EVALUATOR])
    return len(layout.roles[TRAINER]) == engines == 1 and layout.shared and engine == "builtin"


def _hosts(
    config: Config, shape: Shape, layout: Layout, rank: RankMemory, generator: GeneratorMemory, engine: str | None
) -> Counter[str]:
    """The host memory of each machine. The driver is on the first."""
    ranks, engines = layout.roles[TRAINER], [*layout.roles[GENERATOR], *layout.roles[EVALUATOR]]
    on_gpu, hosts = bool(ranks[0].gpus), Counter({ranks[0].host: DRIVER})
    size = itemsize(config, on_gpu)
    published, handed_over = _published(config, shape, on_gpu), _hands_over(layout, engine)
    process = GPU_WORKER if on_gpu else WORKER
    for worker in {*ranks, *engines}:
        trains, generates = worker in ranks, worker in engines
        need = process + SCORER * generates
        if generates and engine == "vllm":
            # Its front end, and a process for each device.
            need += WORKER + process * config.rollout.tensor_parallel
        if on_gpu:
            # On a shared GPU, whichever role sleeps is in host memory.
            need += rank.offloaded * trains + max(rank.resting, generator.weights) * (trains and generates)
        elif trains and generates and engine == "builtin" and not layout.overlap:
            # They take turns in one heap.
            need += max(rank.peak + generator.weights, rank.resting + generator.peak)
        else:
            need += rank.peak * trains + generator.peak * generates
        if trains and not (handed_over and not on_gpu and size == FLOAT32):
            # A snapshot of its rows, and in 16 bits the last one too, to take a delta from.
            need += published // len(ranks) * (1 if handed_over or size == FLOAT32 else 2)
        hosts[worker.host] += need
    for worker in layout.roles[EPISODES]:
        hosts[worker.host] += WORKER + SCORER
    for host in {worker.host for worker in layout.roles[GENERATOR] if not handed_over}:
        # The copy that a machine's generators load from.
        hosts[host] += published
    return hosts
