"""The cores and the cards that a process finds."""

import pytest
import torch

from detectors import hardware
from detectors.errors import InputError
from detectors.hardware import Hardware
from detectors.threads import cpu_quotas
from tests import making


@pytest.mark.parametrize(
    ("listing", "files", "expected"),
    [
        ("0::/", {"cpu.max": "400000 100000\n"}, [4]),
        ("0::/job/step", {"job/step/cpu.max": "max 100000\n", "job/cpu.max": "250000 100000\n"}, [2.5]),
        (
            "3:cpu,cpuacct:/docker/a",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            [0.5],
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_a_containers_cpu_quota_is_found(tmp_path, listing, files, expected):
    making.write(tmp_path / "proc/self/cgroup", listing)
    for name, text in files.items():
        making.write(tmp_path / "sys/fs/cgroup" / name, text)
    assert list(cpu_quotas(tmp_path)) == expected


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that can use no card")
def test_a_card_that_torch_cannot_use_is_an_error_unless_the_cpu_is_chosen(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "DEVICE_FILES", making.write(tmp_path / "nvidia0", "").parent)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(InputError, match=r"There is an NVIDIA card here, and torch .* can't use it"):
        Hardware.detect()
    assert Hardware.detect("cpu").kind == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert Hardware.detect().kind == "cpu"
