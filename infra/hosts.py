"""Ray nodes as separate hosts on one Linux machine.

Each is in namespaces of its own, with its own address, name, cache and temporary folder. A bridge
joins them, and nothing leads out of it. Run as a module, this is the manager that replaces a host
that has died.
"""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
import time
from itertools import count
from pathlib import Path

import psutil

HEAD = "10.77.0.1"
BRIDGE = "satdet0"
OBJECT_STORE_BYTES = 100 * 2**20
INSIDE = "SATDET_OWN_NETWORK"
HOST = """
set -e
mount --bind {own} {local}
hostname {address}
ip link set lo up
until ip link show eth0 >/dev/null 2>&1; do sleep 0.1; done
ip address add {address}/24 dev eth0
ip link set eth0 up
exec ray start --block --address={head} --node-ip-address={address} {options}
"""


def enter_own_network() -> None:
    """Starts this program again in a network of its own, so that the machine's is never touched.

    It needs root and iproute2.
    """
    if INSIDE not in os.environ:
        os.execvpe("unshare", ["unshare", "--net", "--uts", *sys.orig_argv], os.environ | {INSIDE: "1"})
    _run("ip link set lo up", f"ip link add {BRIDGE} type bridge", f"ip address add {HEAD}/24 dev {BRIDGE}")
    _run(f"ip link set {BRIDGE} address 02:00:00:00:00:01 up", f"hostname {HEAD}")


def set_apart(apart: bool) -> None:
    """Cuts the hosts off from each other, or joins them again. Each still reaches the head."""
    for link in (name for name in psutil.net_if_stats() if name.startswith("host")):
        _run(f"bridge link set dev {link} isolated {'on' if apart else 'off'}")


def _run(*commands: str) -> None:
    for command in commands:
        subprocess.run(command.split(), check=True)


def main(port: int, dashboard_port: int, hosts: int, cores: int) -> None:
    """The head has no CPU. Every host has a folder of its own in the place of TMPDIR's parent."""
    local = Path(os.environ["TMPDIR"]).parent
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"):
        os.environ.pop(name, None)
    each = f"--num-gpus=0 --object-store-memory={OBJECT_STORE_BYTES} --dashboard-agent-listen-port=0"
    each += " --min-worker-port=0 --max-worker-port=0"
    head = f"--head --num-cpus=0 --node-ip-address={HEAD} --port={port} --dashboard-port={dashboard_port}"
    running, numbers = [subprocess.Popen(f"ray start --block {head} {each}".split())], count(2)
    while running[0].poll() is None:
        running = [process for process in running if process.poll() is None]
        if len(running) <= hosts:
            own = local.with_name(f"host-{(number := next(numbers))}")
            (own / "tmp").mkdir(parents=True)
            places = {"own": shlex.quote(str(own)), "local": shlex.quote(str(local)), "head": f"{HEAD}:{port}"}
            script = HOST.format(**places, address=f"10.77.0.{number}", options=f"--num-cpus={cores} {each}")
            running.append(subprocess.Popen(["unshare", "--net", "--mount", "--uts", "bash", "-c", script]))
            while os.readlink(f"/proc/{running[-1].pid}/ns/net") == os.readlink("/proc/self/ns/net"):
                time.sleep(0.05)
            _run(f"ip link add host{number} type veth peer name eth0 netns {running[-1].pid}")
            _run(f"ip link set host{number} master {BRIDGE} up")
        time.sleep(0.5)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
