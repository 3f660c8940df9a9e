import builtins
import os

import pytest

from isoflop.trainer.engine.device import devices


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="only Linux has these quotas")
@pytest.mark.parametrize(
    ("quota", "workers"), [("400000 100000", 4), ("50000 100000", 1), ("max 100000", 96)]
)
def test_a_pod_on_a_large_host_has_a_worker_for_each_core_of_its_quota(monkeypatch, tmp_path, quota, workers):
    (file := tmp_path / "cpu.max").write_text(quota)
    moved, usual_open, exists = {"/sys/fs/cgroup/cpu.max": file}, open, os.path.exists
    monkeypatch.setattr(
        builtins, "open", lambda path, *rest, **named: usual_open(moved.get(path, path), *rest, **named)
    )
    monkeypatch.setattr(os.path, "exists", lambda path: exists(moved.get(path, path)))
    monkeypatch.setattr(os, "cpu_count", lambda: 96)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(96)))
    assert devices("cpu") == ["cpu"] * workers
