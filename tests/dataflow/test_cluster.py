"""A borrowed cluster's workers."""

import logging

from distributed import Client, LocalCluster

from dataflow.cluster import Cluster
from dataflow.group import WorkerGroup
from tests.runs import until


def test_an_adaptive_cluster_keeps_the_workers_in_use_until_they_are_given_back():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": logging.CRITICAL}
    with (
        LocalCluster(n_workers=3, processes=False, protocol="tcp://", **options) as local,
        Client(local, set_as_default=False) as client,
    ):
        with Cluster.join(client, "cluster tests", 60, 30) as cluster:
            holding, between_groups, _ = cluster.workers().result()
            group = WorkerGroup(cluster, [holding], "list", list, ["kept"])
            group.ready.result()
            cluster.apply(between_groups, "check", int).result()
            local.adapt(minimum=0, maximum=3, interval="20ms", wait_count=2)
            until(lambda: len(local.scheduler.workers) < 3, 30)
            assert local.scheduler.workers_to_close(target=0) == []
            assert set(local.scheduler.workers) == {holding.address, between_groups.address}
            assert group.copy().result() == [["kept"]]
            group.close().result()
        until(lambda: not local.scheduler.workers, 30)
