"""One machine's checks. tests/infra has those of a cluster."""

import socket

from ray_jobs.doctor.checks import check_mlflow, check_node, versions
from ray_jobs.store.home import Home
from tests import making


def test_a_sound_machine_passes(tmp_path):
    checks = check_node(versions(), 0, str(making.write(tmp_path / "marker", "")), str(tmp_path))
    assert [(each.check, each.passed) for each in checks] == [
        (name, True) for name in ("versions", "step", "storage", "data")
    ]


def test_each_failure_has_its_fix(tmp_path, monkeypatch):
    checks = check_node("Python 3.1", 4, str(tmp_path / "marker"), str(tmp_path / "missing"))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{closed.getsockname()[1]}")
        checks.append(check_mlflow(Home.at(tmp_path)))
    fixes = {"versions": "one image", "GPUs": "nvidia-smi", "storage": "every node mounts", "data": "every node mounts"}
    for each, (name, fix) in zip(checks, (fixes | {"MLflow": "MLFLOW_TRACKING_URI"}).items(), strict=True):
        assert (each.check, each.passed, fix in each.fix) == (name, False, True)
