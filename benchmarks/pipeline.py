"""The loop, Dask and the store, with a model too small to matter or with stand-ins that sleep."""

import asyncio
import logging
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import sleepers, tasks
from benchmarks.measure import Options, Row, apart

GENERATORS, IN_FLIGHT = 64, 4096


def _train(scratch: str, name: str, overrides: list[str], generator: type | None = None, client: Any = None) -> Any:
    from training.driver import Workers, prepare
    from training.job import Job
    from training.settings import load_config

    common = [f"model.name={scratch}/model", f"run.dir={scratch}/{name}", f"data.train={tasks.__file__}:numbered"]
    config = load_config(None, *common, f"reward.functions={tasks.__file__}:varied", *overrides)
    driver = prepare(config, client, Workers(generator, sleepers.SleepingRank) if generator else None)
    return Job(driver.session, driver.run).wait(show=False)


def tiny_model(scratch: Path) -> str:
    from tests import tiny

    return tiny.save(scratch / "model")


def asynchronous(options: Options) -> Iterator[Row]:
    tiny_model(options.scratch)
    times = {}
    for staleness in (4, 0):
        # These runs sleep nearly all the time, so the repeats go side by side.
        with ThreadPoolExecutor(options.repeats) as pool:
            runs = [pool.submit(apart, long_tailed, str(options.scratch), staleness, n) for n in range(options.repeats)]
        times[staleness] = [run.result()[0] for run in runs]
    yield Row("30 steps at max_staleness=4 (sleeping)", "s", times[4], "max_staleness=0", times[0])


def long_tailed(scratch: str, staleness: int, seed: int) -> float:
    overrides = [f"rollout.max_staleness={staleness}", f"run.seed={seed}", "run.steps=30", "cluster.dashboard=false"]
    return _train(scratch, f"{staleness}-{seed}", overrides, sleepers.LongTailed).metrics().seconds.sum()


def overhead(options: Options) -> Iterator[Row]:
    tiny_model(options.scratch)
    runs = [apart(tiny_steps, str(options.scratch), repeat)[0] for repeat in range(options.repeats)]
    yield Row(
        "tiny model's whole step, at step 2,000",
        "ms",
        [late for _, late in runs],
        "at step 10",
        [e for e, _ in runs],
        True,
    )


def tiny_steps(scratch: str, repeat: int) -> tuple[float, float]:
    """The median of the 20 steps from step 10, and of the last 20."""
    overrides = ["run.steps=2000", "train.prompts_per_step=2", "rollout.group_size=4", "rollout.max_new_tokens=2"]
    seconds = _train(scratch, str(repeat), overrides).metrics().seconds * 1000
    return seconds[9:29].median(), seconds[-20:].median()


def driver(options: Options) -> Iterator[Row]:
    tiny_model(options.scratch)
    rates = [apart(many_generators, str(options.scratch), repeat)[0] for repeat in range(options.repeats)]
    # A group keeps its places until its slowest episode ends, and the slowest of 8 takes 1 + 0.1 x 7/9 of the mean.
    possible = IN_FLIGHT / (sleepers.STEADY_SECONDS * (1 + 0.1 * 7 / 9))
    yield Row("64 generators, 4,096 episodes in flight (sleeping)", "episodes/s", rates, "no delay", [possible], True)


def many_generators(scratch: str, repeat: int) -> float:
    """Episodes a second, from the time that each of the 512 groups in flight takes to be followed by the next."""
    from distributed import Client, LocalCluster

    options = {
        "n_workers": 0,
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "silence_logs": logging.CRITICAL,
    }
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        spawn = multiprocessing.get_context("spawn")
        hosts = [spawn.Process(target=_host, args=(cluster.scheduler_address, n)) for n in (33, GENERATORS - 32)]
        for host in hosts:
            host.start()
        overrides = [
            f"rollout.workers={GENERATORS}",
            f"rollout.max_concurrent={IN_FLIGHT // GENERATORS}",
            "train.workers=1",
        ]
        overrides += ["rollout.max_staleness=15", "train.prompts_per_step=64", "run.steps=40", "cluster.timeout=120"]
        # A scorer's process for each of the 64 would measure this machine's memory, not the driver.
        overrides += ["reward.functions=[]", f"rollout.agent={tasks.__file__}:quick", "cluster.heartbeat_timeout=120"]
        try:
            run = _train(scratch, str(repeat), overrides, sleepers.Steady, client)
        finally:
            for host in hosts:
                host.kill()
    rows = run.trajectories()[["position", "started_at"]].compute(scheduler="sync")
    starts = rows.groupby("position").started_at.min().sort_values().reset_index(drop=True)
    return IN_FLIGHT / starts.diff(IN_FLIGHT // 8).mean().total_seconds()


def _host(address: str, count: int) -> None:
    """Many workers in one process."""
    import dask
    from distributed import Worker

    from dataflow.processes import QUIET

    async def serve() -> None:
        settings = {"host": "127.0.0.1", "nthreads": 1, "memory_limit": 0, "dashboard_address": "127.0.0.1:0"}
        workers = [await Worker(address, **settings) for _ in range(count)]
        await workers[0].finished()

    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    dask.config.set(QUIET)
    asyncio.run(serve())
