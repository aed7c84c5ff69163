import signal

import pytest
import torch
from dask.utils import key_split
from distributed import get_task_stream
from distributed.utils import color_of, palette

from dataflow import host
from dataflow.cluster import Cluster
from dataflow.errors import WorkerError
from dataflow.group import Each, Split, WorkerGroup
from dataflow.placement import Spec
from tests.dataflow.members import Counter
from tests.runs import TASK, until


@pytest.fixture
def cluster(client):
    with Cluster.join(client, "group tests", 60, 30) as cluster:
        yield cluster


@pytest.fixture
def group(cluster):
    group = WorkerGroup(cluster, cluster.workers().result()[:2], "counter", Counter, Each(range(2)))
    yield group
    group.close().result()


def test_calls_reach_all_ranks_or_one_in_the_order_that_they_were_made(group):
    group.add("slow", seconds=0.2), group[1].add("own"), group.add(Split([1, 2, 3]))
    assert group.add(Each("ab")).result() == [["slow", [1], "a"], ["slow", "own", [2, 3], "b"]]


def test_async_methods_run_concurrently(group):
    waiting = [group.wait() for _ in range(5)]
    group.wake()
    assert [future.result(30) for future in waiting] == [[True, True]] * 5


def test_an_attributes_async_method_does_not_hold_up_plain_ones(group):
    waiting = group.part.wait()
    group.part.wake()
    assert waiting.result(60) == [True, True]


def test_the_wrapped_module_is_reached(group):
    x = torch.ones(4, 2, dtype=torch.bfloat16)
    assert not group[0].module(x).result().any()
    assert group.module.eval().result() == [None, None]
    assert [(y.shape, y.dtype, bool(y.any())) for y in group.module(Split(x)).result()] == [
        ((2, 3), torch.bfloat16, True)
    ] * 2
    assert group[0].parameter_count().result() == 9


def test_an_exception_comes_back_with_its_rank_and_traceback(group):
    with pytest.raises(WorkerError, match=r"(?s)counter rank 1 on worker-1.*in fail_on.*KeyError") as caught:
        group.fail_on(1).result()
    assert caught.value.rank == 1
    assert group.add(1).result() == [[1], [1]]


def test_workers_are_kept_from_other_owners_and_freed_when_their_driver_is_gone(client, cluster):
    with Cluster.join(client, "another run", 60, 30) as other:
        group = WorkerGroup(other, other.workers().result()[:2], "counter", Counter, 0)
        group.ready.result()
        assert [worker.name for worker in cluster.workers().result()] == ["worker-2", "worker-3"]
    until(lambda: not any(client.run(lambda: len(host._members)).values()), 20)
    assert len(cluster.workers().result()) == 4


def test_a_worker_that_freezes_before_it_joins_is_replaced():
    with Cluster.local([Spec("only")], "group tests", 1, None) as cluster:
        frozen = until(lambda: cluster.processes._running.get("only"))
        frozen.send_signal(signal.SIGSTOP)
        (worker,) = until(lambda: cluster.workers().result(), 60)
        assert (worker.pid != frozen.pid, frozen.poll()) == (True, -signal.SIGKILL)


def test_a_runs_tasks_have_colours_of_their_own_in_the_dashboard(train, client):
    with get_task_stream(client) as stream:
        train("run.steps=2", "train.workers=2", f"data.eval={TASK}:held_out")
    shades = {name: palette.index(color_of(name)) for name in {key_split(task["key"]) for task in stream.data}}
    main = sorted(shades[name] for name in ("generate_text", "train", "publish_weights"))
    others = [shades[name] for name in ("scoring", "update", "save", "persist", "evaluate")]
    assert len({*main, *others}) == 8 and min(main[1] - main[0], main[2] - main[1]) >= 5
