"""Ray's real autoscaler on one machine, over a head with no CPU.

Its nodes are processes that Ray's own test provider starts. They may declare GPUs that they lack.
"""

from __future__ import annotations

import os
import secrets
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import yaml

from infra.services import free_port, kill_tree
from ray_jobs.cluster.resources import private_environment

PROVIDER = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
HEAD, HEAD_ID = "ray.head.default", "f" * 51 + "00000"
"""That provider's names for the head."""
OBJECT_STORE_BYTES = 100 * 2**20
ANY_PORT = "--min-worker-port=0 --max-worker-port=0"
MARK = "SATDET_AUTOSCALED"
EMPTY_LISTS = (
    "cluster_synced_files rsync_exclude rsync_filter initialization_commands setup_commands head_setup_commands "
    "worker_setup_commands head_start_ray_commands worker_start_ray_commands"
)


def _configuration(resources: Mapping[str, int], most: int, idle_seconds: float, port: int) -> dict[str, Any]:
    switches = ("use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check", "launch_multiple")
    worker = {**resources, "object_store_memory": OBJECT_STORE_BYTES}
    return {
        "cluster_name": "satdet",
        "max_workers": most,
        "upscaling_speed": 1.0,
        "idle_timeout_minutes": idle_seconds / 60,
        "provider": {
            "type": "external",
            "module": PROVIDER,
            "gcs_address": f"127.0.0.1:{port}",
            **dict.fromkeys(switches, True),
        },
        "head_node_type": HEAD,
        "available_node_types": {
            HEAD: {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "worker": {"resources": worker, "node_config": {}, "min_workers": 0, "max_workers": most},
        },
        **{name: {} for name in ("auth", "docker", "file_mounts")},
        **{name: [] for name in EMPTY_LISTS.split()},
        "file_mounts_sync_continuously": False,
    }


@contextmanager
def autoscaled(
    folder: Path, resources: Mapping[str, int], most: int, idle_seconds: float = 30, dashboard: bool = False
) -> Iterator[dict[str, str]]:
    """A cluster that grows to `most` nodes with these resources. Gives a client's environment."""
    port, dashboard_port, mark = free_port(), free_port(), secrets.token_hex(8)
    file = folder / "autoscaling.yaml"
    file.write_text(yaml.safe_dump(_configuration(resources, most, idle_seconds, port)))
    client = {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(16),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    environment = os.environ | private_environment(folder) | client
    environment |= {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
    environment |= dict.fromkeys(("RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"), HEAD_ID)
    environment |= {MARK: mark, "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9"}  # `ray start` reports once anyway
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), environment["PATH"]])
    options = f"--head --num-cpus=0 --num-gpus=0 --port={port} {ANY_PORT} --object-store-memory={OBJECT_STORE_BYTES}"
    serving = f"--include-dashboard={dashboard} --dashboard-port={dashboard_port} --dashboard-agent-listen-port=0"
    command = ["ray", "start", *options.split(), *serving.split(), f"--autoscaling-config={file}"]
    try:
        with open(folder / "ray.log", "wb") as log:
            subprocess.run(command, env=environment, cwd=folder, stdout=log, stderr=log, check=True)
        yield client | {"RAY_ADDRESS": f"127.0.0.1:{port}", "DASHBOARD": f"http://127.0.0.1:{dashboard_port}"}
    finally:
        for process in psutil.process_iter():  # Ray's processes leave their parent, and keep its environment
            with suppress(psutil.Error):
                if process.environ().get(MARK) == mark:
                    kill_tree(process)
