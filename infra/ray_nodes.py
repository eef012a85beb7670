"""Runs a Ray head and its other nodes on loopback, and replaces a node that dies,
as a real cluster's manager would.

`ray start` would send a usage report, and only `ray stop` ends it, together with every other Ray on
the machine.
"""

from __future__ import annotations

import sys
import time
from typing import Any

from ray.cluster_utils import Cluster

OBJECT_STORE_BYTES = 256 * 2**20


def main(port: int, dashboard_port: int, nodes: int, cores: int) -> None:
    each: dict[str, Any] = {
        "num_cpus": cores,
        "object_store_memory": OBJECT_STORE_BYTES,
        "node_ip_address": "127.0.0.1",
    }
    head: dict[str, Any] = {
        "gcs_server_port": port,
        "include_dashboard": True,
        "dashboard_host": "127.0.0.1",
        "dashboard_port": dashboard_port,
    }
    cluster = Cluster()
    cluster.add_node(**each, **head, num_gpus=None if nodes == 1 else 0, dashboard_agent_listen_port=0)
    while True:
        for node in list(cluster.worker_nodes):
            if any(kind == "raylet" for kind, _ in node.dead_processes()):
                cluster.remove_node(node, allow_graceful=False)
        for _ in range(nodes - 1 - len(cluster.worker_nodes)):
            cluster.add_node(**each, wait=False, dashboard_agent_listen_port=0)
        time.sleep(1)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
