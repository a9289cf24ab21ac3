import json
from pathlib import Path

import psutil
import pytest

distributed = pytest.importorskip("distributed")


def test_a_cluster_that_loses_a_worker_gives_the_verdicts_of_a_local_run(harness):
    with distributed.LocalCluster(
        n_workers=0, host="127.0.0.1", scheduler_port=0, protocol="tcp", dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    ) as cluster:  # fmt: skip
        flags = ["--host", "127.0.0.1", "--nthreads", 1, "--no-nanny", "--no-dashboard"]
        flags += ["--dashboard-address", "127.0.0.1:0", "--local-directory", "dask"]
        address = cluster.scheduler_address
        workers = [harness.spawn(address, *flags, module="distributed.cli.dask_worker") for _ in range(2)]
        harness.wait_for(lambda: len(cluster.scheduler.workers) == 2)

        script = {"case2": "abort", "case3": "wrong", "case6": "wait", "case11": "wrong"}
        command = (*harness.matrix({"items": 12, "log": "log", "gate": "gate", **script}), "--seed", 1)
        client = harness.spawn(*command, "--scheduler", address, "--out", "remote")
        harness.wait_for(lambda: "case6" in dict(harness.started()))
        ancestors = {parent.pid for parent in psutil.Process(int(dict(harness.started())["case6"])).parents()}
        (victim,) = [worker for worker in workers if worker.pid in ancestors]
        victim.kill()
        harness.wait_for(lambda: [case for case, _ in harness.started()].count("case6") == 2)
        Path("gate").touch()
        assert client.wait(120) == 1
        (survivor,) = set(workers) - {victim}
        harness.wait_for(lambda: not psutil.Process(survivor.pid).children())

    assert harness(*command).exit_code == 1
    assert harness.verdicts("remote") == harness.verdicts()
    assert len(harness.verdicts()) == 12
    stored = [json.loads(path.read_text())["case"] for path in Path("remote").glob("failures/*/result.json")]
    assert sorted(stored) == ["case11", "case2", "case3"]
