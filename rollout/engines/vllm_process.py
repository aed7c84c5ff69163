"""The process that holds vLLM's `AsyncLLM`. It gets (number, method, arguments), and answers (number, outcome).

In between it sends (None, whether each request is queued).
"""

import asyncio
import itertools
import math
import os
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, get_args

import psutil
import torch
from transformers import AutoConfig, AutoModel
from vllm import AsyncEngineArgs, SamplingParams
from vllm.config.lora import MaxLoRARanks
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine import exceptions
from vllm.v1.engine.async_llm import AsyncLLM

from rollout.engines import LISTENER, EngineDeadError, Scored, WeightsError
from rollout.engines.config import EngineSetup
from rollout.engines.stops import StopStrings
from rollout.engines.vllm_images import Prompts
from rollout.engines.vllm_queue import QueueWatch
from rollout.model.capabilities import other_layers
from rollout.model.loading import compute_dtype
from rollout.records import Completion, Sampling, derive_seed
from storage.errors import InputError
from storage.models import ADAPTER


class Server:
    """Owns vLLM's engine, and knows which version and adapter it holds.

    An update aborts every request, and `generate` sends the rest of each again. So each vLLM request has one version
    and one adapter. vLLM can keep requests through a pause, but it cannot move them to another adapter.
    """

    def __init__(self, setup: EngineSetup) -> None:
        self._setup = setup
        self.llm = AsyncLLM.from_vllm_config(_configure(setup), disable_log_stats=True)
        self._stops, self._prompts = StopStrings(setup.folder), Prompts(self.llm, setup)
        self._ids = itertools.count(1)
        self._lock = asyncio.Lock()
        self._version = 0
        self._adapter: Any = None
        self._asleep = self._half_updated = False

    async def generate(self, token_ids: list[int], sampling: Sampling) -> Completion:
        if sampling.temperature and not 0.01 <= sampling.temperature <= 2:
            raise InputError(f"vLLM takes a temperature of 0, or from 0.01 to 2, and not {sampling.temperature}")
        completion = Completion()
        while True:
            done, room = len(completion.token_ids), self.llm.model_config.max_model_len
            if len(token_ids) + done >= room:
                raise InputError(f"vLLM has room for only {room} tokens in a sequence: raise rollout.memory_share")
            settings = SamplingParams(
                max_tokens=sampling.max_new_tokens - done,
                temperature=sampling.temperature,
                top_p=sampling.top_p,
                # With the same seed, the rest would be drawn with the noise that chose the first tokens.
                seed=derive_seed(sampling.seed, done),
                stop_token_ids=list(sampling.stop_ids),
                ignore_eos=True,
                logprobs=0,
                flat_logprobs=True,
                detokenize=False,
                # Tokens are seen as they come: they show who is queued, and vLLM's own stop strings would miss one
                # that an update divides between two of its requests.
                output_kind=RequestOutputKind.DELTA,
            )
            prompt = self._prompts.of(token_ids + completion.token_ids)
            async with self._turn():
                if self._asleep:
                    raise RuntimeError("the engine sleeps until its next update")
                version = self._version
                queue = await self.llm.add_request(str(next(self._ids)), prompt, settings, lora_request=self._adapter)
            try:
                reason = await self._collect(queue, completion, version, sampling.stop)
            except asyncio.CancelledError:
                await self.llm.abort(queue.request_id, internal=True)
                raise
            if not all(map(math.isfinite, completion.logprobs)):
                raise FloatingPointError("the model's logits are not finite")
            if reason == "stop" or len(completion.token_ids) == sampling.max_new_tokens:
                completion.finish_reason = "stop" if reason == "stop" else "length"
                return completion
            if reason not in ("abort", "length"):
                raise RuntimeError(f"vLLM ended a request with the reason {reason}")

    async def _collect(self, queue: Any, completion: Completion, version: int, stop: tuple[str, ...]) -> str:
        """Add one vLLM request's tokens to `completion`, and return why it ended."""
        while True:
            output = (await queue.get()).outputs[0]
            if output.token_ids:
                LISTENER.get()(False)
                completion.token_ids += output.token_ids
                completion.logprobs += output.logprobs.logprobs
                completion.versions += [version] * len(output.token_ids)
            if end := self._stops.end(completion.token_ids, len(output.token_ids), stop):
                await self.llm.abort(queue.request_id, internal=True)
                del completion.token_ids[end:], completion.logprobs[end:], completion.versions[end:]
                return "stop"
            if output.finish_reason:
                return output.finish_reason

    async def capacity(self, length: int) -> int:
        return min(await self.llm.collective_rpc("rollbook_capacity", args=(length,)))

    async def score(self, sequences: list[Scored]) -> list[list[float]]:
        async with self._turn():
            if any(len(one.token_ids) >= (room := self.llm.model_config.max_model_len) for one in sequences):
                raise InputError(f"vLLM has room for only {room} tokens in a sequence: raise rollout.memory_share")
        # Prompt logprobs are never cached, so equal rows are asked for once.
        distinct = list(dict.fromkeys(tuple(one.token_ids) for one in sequences))
        found = dict(zip(distinct, await asyncio.gather(*(self._score(list(ids)) for ids in distinct)), strict=True))
        return [[found[tuple(ids)][at - 1] for at in positions] for ids, positions, _ in sequences]

    async def update(self, version: int, files: list[str], probe: list[int]) -> list[float]:
        adapter = next((Path(file) for file in files if Path(file).name == ADAPTER), None)
        async with self._turn(replacing=bool(files) and not adapter):
            self._half_updated = True
            if self._asleep:
                await self.llm.wake_up()
                self._asleep = False
            await self.llm.pause_generation(mode="abort", clear_cache=bool(files))
            if files and self._adapter:
                await self.llm.remove_lora(self._adapter.lora_int_id)
                self._adapter = None
            if adapter:
                number = next(self._ids)
                self._adapter = LoRARequest(str(number), number, str(adapter.parent))
                await self.llm.add_lora(self._adapter)
                await self._on_workers("rollbook_check_adapter", number)
            elif files:
                await self._on_workers("rollbook_load", files)
                if self._setup.vision == "trained":
                    await self.llm.reset_encoder_cache()
            await self.llm.resume_generation()
            self._version, self._half_updated = version, False
            # No request runs until the lock is free, so the answer does not depend on a batch.
            return await self._score(probe) if probe else []

    async def sleep(self) -> None:
        async with self._turn():
            if self._setup.shared:
                # Level 1 keeps the weights in host memory: the next update may bring none, or only an adapter.
                await self.llm.sleep(level=1)
                self._asleep = True

    async def _on_workers(self, method: str, argument: Any) -> None:
        if faults := [fault for fault in await self.llm.collective_rpc(method, args=(argument,)) if fault]:
            raise WeightsError(faults[0])

    async def _score(self, ids: list[int]) -> list[float]:
        settings = SamplingParams(
            max_tokens=1, temperature=0, prompt_logprobs=0, detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY
        )
        queue = await self.llm.add_request(
            str(next(self._ids)), self._prompts.of(ids), settings, lora_request=self._adapter
        )
        found = (await queue.get()).prompt_logprobs
        return [
            logprobs[token].logprob if token >= 0 else math.nan
            for logprobs, token in zip(found[1:], ids[1:], strict=True)
        ]

    @asynccontextmanager
    async def _turn(self, replacing: bool = False) -> AsyncIterator[None]:
        """After a failed update, the only turn is for `replacing` every weight."""
        async with self._lock:
            if self._half_updated and not replacing:
                raise RuntimeError("an update failed part way, so the engine's weights are unknown")
            yield


def _configure(setup: EngineSetup) -> Any:
    gpu = bool(setup.gpus)
    if not (current_platform.is_cuda_alike() if gpu else current_platform.is_cpu()):
        device = "GPU" if gpu else "CPU"
        raise InputError(f"rollout.engine: the installed vLLM cannot use this worker's {device}; choose builtin")
    dtype = compute_dtype(setup.dtype, torch.device("cuda" if gpu else "cpu"))
    ranks = get_args(MaxLoRARanks)
    if setup.lora_rank > max(ranks):
        raise InputError(f"model.lora_rank: vLLM allows at most {max(ranks)}")
    if setup.lora_rank and gpu and dtype == torch.float32:
        raise InputError("model.dtype: on a GPU, vLLM runs LoRA only in 16 bits; choose bfloat16")
    text = (whole := AutoConfig.from_pretrained(setup.folder)).get_text_config()
    if setup.vision and whole.model_type == "gemma3" and not gpu:
        raise InputError(
            "on a CPU, vLLM does not let Gemma 3's image tokens see each other: set rollout.engine=builtin"
        )
    recurrent, scaling = other_layers(text), _query_scaling(text)
    try:
        config = AsyncEngineArgs(
            model=setup.folder,
            dtype=dtype,
            tensor_parallel_size=setup.config.tensor_parallel,
            gpu_memory_utilization=setup.memory_share,
            max_num_seqs=setup.config.max_batch,
            max_model_len=_context(text, setup.longest),
            hf_overrides={"text_config": scaling} if scaling and text is not whole else scaling,
            **_for_images(setup),
            # Mistral's folders also hold a format of its own, with other names for the weights.
            config_format="hf",
            load_format="safetensors",
            tokenizer_mode="hf",
            enable_lora=setup.lora_rank > 0,
            max_lora_rank=min(rank for rank in ranks if rank >= setup.lora_rank),
            lora_target_modules=_beside_experts(text) if setup.lora_rank else None,
            enable_sleep_mode=gpu and setup.shared,
            enforce_eager=not gpu,
            # After part of a seeded prompt, vLLM rewinds its random generator, which crashes on a CPU.
            enable_chunked_prefill=None if gpu else False,
            # Recurrent layers can cache a prefix only in such parts.
            enable_prefix_caching=None if gpu or not recurrent else False,
            generation_config="vllm",
            logprobs_mode="processed_logprobs",
            worker_extension_cls="rollout.engines.vllm_worker.WorkerExtension",
            use_tqdm_on_load=False,
        ).create_engine_config(UsageContext.LLM_CLASS)
    except ValueError as error:
        cause = error.errors()[0]["msg"] if hasattr(error, "errors") else str(error)
        raise InputError(f"rollout.engine: vLLM refuses this model or these settings: {cause[:300]}") from None
    if not gpu:
        model, parallel = config.model_config, config.parallel_config
        # All of the cache is touched at once. Most of the share is left for the weights and for vLLM's processes.
        token = 2 * model.get_num_layers(parallel) * model.get_num_kv_heads(parallel) * model.get_head_size()
        room = psutil.virtual_memory().total * setup.memory_share / 4 / setup.config.tensor_parallel
        # Sequences take whole blocks, and vLLM keeps one for itself.
        need = setup.config.max_batch * (model.max_model_len + 2 * config.cache_config.block_size) * token
        config.cache_config.kv_cache_memory_bytes = int(min(room, need * dtype.itemsize))
    return config


def _for_images(setup: EngineSetup) -> dict[str, Any]:
    if setup.vision is None:
        return {"language_model_only": True}
    if setup.vision == "trained" and setup.lora_rank:
        raise InputError('with vLLM, model.vision="trained" needs all weights to be trained: set model.lora_rank=0')
    return {
        "mm_processor_kwargs": setup.image_args,
        # Its own cache of processed images would give their tensors only the first time.
        "mm_processor_cache_gb": 0,
        # On the device it would go by the processor's file alone, and not by its class's defaults.
        "mm_device_do_normalize": False,
        "limit_mm_per_prompt": {"video": 0},
    }


def _context(text: Any, longest: int | None) -> int:
    """-1 is the model's context, or as much of it as the cache holds."""
    rope = getattr(text, "rope_parameters", None) or {}
    # transformers chooses LongRoPE's factors by the length of the sequence, and vLLM by this limit.
    short = rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else 0
    return short if longest and longest <= short else -1


def _query_scaling(text: Any) -> dict[str, Any]:
    """Ministral 3 scales its queries at late positions. vLLM reads that only from Mistral's own kind of config."""
    rope = getattr(text, "rope_parameters", None) or {}
    if not rope.get("llama_4_scaling_beta"):
        return {}
    start = rope["original_max_position_embeddings"]
    return {"llama_4_scaling": {"original_max_position_embeddings": start, "beta": rope["llama_4_scaling_beta"]}}


def _beside_experts(text: Any) -> list[str] | None:
    """If the model has experts, the layers that get an adapter. vLLM would run its slower kernels on them too."""
    with torch.device("meta"):
        layers = dict(AutoModel.from_config(text).named_modules())
    linear = {name.rpartition(".")[2] for name, layer in layers.items() if isinstance(layer, torch.nn.Linear)}
    return sorted(linear) if any(name.endswith(".experts") for name in layers) else None


def _portable(error: Exception) -> Exception:
    """An error that the worker can unpickle without importing vLLM."""
    if isinstance(error, exceptions.EngineDeadError):
        return EngineDeadError(f"vLLM's engine has died: {error}")
    if type(error) in (InputError, WeightsError, ValueError, RuntimeError, FloatingPointError):
        return type(error)(str(error))
    return RuntimeError(f"vLLM failed with {type(error).__name__}: {error}")


async def _serve(connection: Connection, server: Server) -> None:
    loop = asyncio.get_running_loop()
    tasks: dict[int, asyncio.Task[None]] = {}
    watch = QueueWatch()

    async def answer(number: int, method: str, args: tuple[Any, ...]) -> None:
        LISTENER.set(lambda _: watch.sampled(number))
        try:
            with watch.call(number, method):
                outcome = await getattr(server, method)(*args)
        except Exception as error:
            outcome = _portable(error)
        connection.send((number, outcome))

    def take(number: int, method: str, args: tuple[Any, ...]) -> None:
        if method != "cancel":
            tasks[number] = loop.create_task(answer(number, method, args))
            tasks[number].add_done_callback(lambda _: tasks.pop(number))
        elif number in tasks:
            tasks[number].cancel()

    def listen() -> None:
        with suppress(EOFError, OSError):
            while True:
                loop.call_soon_threadsafe(take, *connection.recv())

    listener = threading.Thread(target=listen, daemon=True)
    listener.start()
    while listener.is_alive() and not server.llm.errored:
        await asyncio.sleep(0.1)
        if is_queued := watch.news():
            connection.send((None, is_queued))
    # vLLM never answers a pause or a reload once its core has died. This process's end answers every call.
    os._exit(1)


def main(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    number, _, (setup,) = connection.recv()
    try:
        server = Server(setup)
    except Exception as error:
        connection.send((number, _portable(error)))
    else:
        connection.send((number, None))
        asyncio.run(_serve(connection, server))
