"""Two workers give a single process's measurements, even when one of them is killed."""

import os
import secrets
import signal

import psutil
import pytest
from by_hand import DEVICES
from studies import write

import defeater
from defeater.protocols.running import session
from defeater.record.measurement import read_measurement
from defeater.record.record import Record


def run_killing(folder, finished, monkeypatch, where, is_worker):
    """Run in many small chunks, and kill one worker after the first of the held-out ones."""
    defeater.freeze(folder)
    monkeypatch.setitem(session._CELLS_PER_CHUNK, "language", 256)
    step, seen = Record.step, []

    def killing(record, name, *arguments, **options):
        if name == "test-1.0":
            seen.extend(child.pid for child in psutil.Process().children(recursive=True) if is_worker(child))
            os.kill(seen[0], signal.SIGKILL)
        return step(record, name, *arguments, **options)

    monkeypatch.setattr(Record, "step", killing)

    assert defeater.run(folder, workers=where).outcome == "PASS"
    spread, alone = (read_measurement(Record(place), "test-1") for place in (folder, finished))
    assert spread.arms == alone.arms and spread.values["score"] == pytest.approx(alone.values["score"], abs=1e-4)
    return seen


def command(process):
    return " ".join(process.cmdline()) if process.status() != psutil.STATUS_ZOMBIE else ""


@pytest.mark.parametrize("device", DEVICES)
def test_local_devices(tmp_path, weights, finished, monkeypatch, caplog, device):
    folder = write(tmp_path / "spread", weights)

    assert run_killing(
        folder, finished, monkeypatch, f"{device},{device}", lambda child: "LokyProcess" in command(child)
    )
    assert "A worker died" in caplog.text


def test_a_ray_cluster_of_two_nodes(tmp_path, weights, finished, monkeypatch):
    # Ray reads these on import. The first keeps every node on loopback.
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
    ray = pytest.importorskip("ray")
    from ray.cluster_utils import Cluster

    assert ray.util.get_node_ip_address() == "127.0.0.1"
    # That process asks cloud metadata servers where it is, even with the dashboard and usage reports off.
    monkeypatch.setattr("ray._private.node.Node.start_api_server", lambda node, **options: None)
    node = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 80 * 2**20}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    try:
        cluster.add_node(**node)
        folder = write(tmp_path / "spread", weights)
        workers = run_killing(folder, finished, monkeypatch, cluster.address, lambda p: "ray::_Remote" in command(p))
    finally:
        cluster.shutdown()

    assert len(workers) == 2
