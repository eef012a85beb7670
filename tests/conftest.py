import os
import sys

import pytest
import torch

from data_io.preparation.prepare import prepare
from data_io.synthetic.ground import write_ground_scenes
from detectors import registry
from ray_jobs.gc import raise_gc_threshold

LONGEST = (
    "test_cluster",
    "test_sweeps",
    "demo",
    "test_train",
    "test_parts",
    "test_repeating",
    "test_commands",
    "test_ranks",
    "test_s3",
    "test_docs",
)

# Two test processes run side by side. Threads that wait for each other on shared cores would slow
# both.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
raise_gc_threshold()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a slow fixture stay in one process, and the longest groups start first."""

    def group(item):
        return "demo" if "demo" in item.fixturenames else item.path.stem

    items.sort(key=lambda item: LONGEST.index(group(item)) if group(item) in LONGEST else len(LONGEST))
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group(item)))


@pytest.fixture(scope="session", autouse=True)
def own_environment(tmp_path_factory):
    """No test touches the developer's cache, cluster, tracking server or credentials."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("AWS_", "MLFLOW_TRACKING_", "MLFLOW_EXPERIMENT_", "SATDET_", "RAY_ADDRESS")):
                patch.delenv(name)
        patch.setenv("SATDET_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        yield


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """The data.yaml of 8 training and 5 validation scenes of 128 px."""
    return write_ground_scenes(str(tmp_path_factory.mktemp("scenes")), train=8, val=5, side=128)


@pytest.fixture(scope="session")
def dataset(scenes, tmp_path_factory):
    return prepare(scenes, tmp_path_factory.mktemp("dataset"))


@pytest.fixture(scope="module", params=["moto", "seaweedfs"])
def s3_server(request, tmp_path_factory):
    """Stopped with its module: an idle SeaweedFS can keep a core busy,
    which slows every later training.
    """
    from tests.servers import moto_server, seaweedfs_server  # the CUDA tests run on hosts that lack their libraries

    start = moto_server if request.param == "moto" else seaweedfs_server
    with start(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch):
    """A new bucket, reached through a proxy that counts bytes and can misbehave."""
    with s3_server.bucket(monkeypatch) as bucket:
        yield bucket


@pytest.fixture(autouse=True)
def nothing_left_behind():
    """A test's parts, imports and number of threads do not reach the next one."""
    yield
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    for part in [part for part, entry in registry._entries.items() if not entry.is_bundled]:
        del registry._entries[part]
    for name in ("mine", "helper"):
        sys.modules.pop(name, None)
