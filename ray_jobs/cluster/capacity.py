"""What a cluster has, and what its autoscaler will add.

Ray doesn't publish a cluster's largest size. So satdet asks for what it needs, and the autoscaler
either starts nodes or reports that the request is infeasible.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ray_jobs.cluster import connection  # isort: split

import ray
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply  # type: ignore[attr-defined]
from ray.experimental import internal_kv

from detectors.errors import InputError, RunError
from ray_jobs.cluster.resources import Machines, Placement
from ray_jobs.terminal import printable, say

if TYPE_CHECKING:
    from detectors.hardware import DeviceKind, Hardware, Precision

POLL_SECONDS = 1.0
ANSWER_SECONDS = 120
"""The autoscaler looks at the requests every 5 s."""
ONE_CORE, ONE_GPU = Placement(1, 1, 0), Placement(1, 0, 1)
SEEING_ALL_GPUS = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}

Node = dict[str, Any]


def nodes_with(resource: str) -> list[Node]:
    return [node for node in ray.nodes() if node["Alive"] and node["Resources"].get(resource)]


def start_on[Answer](node: Node, call: Callable[[], Answer]) -> Any:
    """Starts a task there. It takes no resource, so a busy node answers too."""

    def task() -> Answer:
        connection.set_up_worker()
        return call()

    options: dict[str, Any] = {"runtime_env": SEEING_ALL_GPUS, "max_calls": 1} if node["Resources"].get("GPU") else {}
    place = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
    options |= {"num_cpus": 0, "scheduling_strategy": place}
    return ray.remote(**options)(task).remote()


def answer_of(node: Node, task: Any) -> Any:
    """A task's result. Its failure becomes an error of one line that names the node."""
    try:
        return ray.get(task)
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None) or error
        if isinstance(cause, InputError):
            raise InputError(f"On {node['NodeManagerHostname']}: {cause.args[0]}") from None
        text = f"{type(cause).__name__}: {printable(str(cause).strip().partition(chr(10))[0])}"
        raise RunError(f"A task failed on {node['NodeManagerHostname']} with {text}") from None


def start_first_node(device: DeviceKind | None) -> tuple[DeviceKind, list[Node]]:
    """The kind of device that the cluster trains on, and its nodes that are up: at least one."""
    on_gpus = device != "cpu" and _has_gpus(expected=device == "cuda")
    if device == "cuda" and not on_gpus:
        raise InputError("device=cuda, but no node of the cluster has a GPU.")
    while not (nodes := nodes_with("GPU" if on_gpus else "CPU")):
        require_room(ONE_GPU if on_gpus else ONE_CORE)
    return "cuda" if on_gpus else "cpu", nodes


def any_device() -> DeviceKind | None:
    """For the commands that take no `device`, and that give the same result on either.

    Version 1 of the autoscaler can't be asked for GPUs, so they use whichever node it starts.
    """
    if _autoscaler() != 1:
        return None
    require_room(ONE_CORE)
    return None if nodes_with("GPU") else "cpu"


def cluster_machines(device: DeviceKind | None, precision: Precision | None) -> Machines:
    """The driver's node may have no GPU, so a worker node is asked what it computes in."""
    from detectors.hardware import Hardware  # `prepare` uses this module, and needs no torch

    kind, nodes = start_first_node(device)
    if precision:
        hardware = Hardware(kind, precision)
    else:
        hardware = answer_of(nodes[0], start_on(nodes[0], lambda: Hardware.detect(kind)))
    return _machines(nodes, hardware, _autoscaler() is not None)


def as_they_are_now(machines: Machines) -> Machines:
    """With the nodes that have since come and gone."""
    nodes = nodes_with("GPU" if machines.hardware.kind == "cuda" else "CPU")
    return _machines(nodes, machines.hardware, machines.grows) if nodes else machines


def _machines(nodes: list[Node], hardware: Hardware, grows: bool) -> Machines:
    cores, gpus = (tuple(int(node["Resources"].get(name, 0)) for node in nodes) for name in ("CPU", "GPU"))
    return Machines(cores, gpus, hardware, grows)


def _has_gpus(expected: bool) -> bool:
    """Whether the cluster has a GPU node, which is then up."""
    if nodes_with("GPU"):
        return True
    autoscaler = _autoscaler()
    if autoscaler == 1 and not expected:
        raise InputError(
            "No GPU node is up, and version 1 of Ray's autoscaler doesn't say whether it can start one. "
            "Pass device=cuda or device=cpu, or run the cluster with version 2."
        )
    if autoscaler:
        return _wait_for(ONE_GPU, patient=False)
    ever = internal_kv.internal_kv_get_gcs_client().get_all_node_info().values()  # `ray.nodes` empties the dead ones
    if not any(node.resources_total.get("GPU") for node in ever):
        return False
    say("The cluster's GPU nodes are down. Waiting for one to come back. device=cpu trains without them.")
    while not nodes_with("GPU"):
        time.sleep(POLL_SECONDS)
    return True


def require_room(placement: Placement) -> None:
    """Returns once the cluster is large enough, however busy. Refuses what it can never hold."""
    present = ray.cluster_resources()
    if all(amount * placement.workers <= present.get(name, 0) for name, amount in placement.bundle.items()):
        return
    if not (_autoscaler() and _wait_for(placement, patient=True)):
        if placement.workers == 1:
            raise InputError(f"No node of the cluster offers a {'GPU' if placement.gpus else 'CPU'}. Start a worker.")
        raise InputError(f"The cluster cannot grow to hold {placement}. Lower workers.")


def announce_wait(placement: Placement) -> None:
    """Says what a request will wait for, if that isn't free now."""
    free = ray.available_resources()
    if any(amount * placement.workers > free.get(name, 0) for name, amount in placement.bundle.items()):
        say(f"Waiting for the cluster to have room for {placement}.")


def _wait_for(placement: Placement, patient: bool) -> bool:
    """Whether the autoscaler made room.

    It also calls a request infeasible when other work fills the cluster. If `patient`, that answer
    counts only once the cluster is idle.
    """
    wanted = {ONE_CORE: "a node", ONE_GPU: "a GPU node"}.get(placement, f"nodes for {placement}")
    say(f"Waiting for the cluster to start {wanted}{'' if patient else ', if it has any'}.")
    bundle = {name: amount for name, amount in placement.bundle.items() if amount}
    group = ray.util.placement_group([bundle] * placement.workers, placement.strategy)
    started, asked_at = time.monotonic(), None
    try:
        while not group.wait(POLL_SECONDS):
            if _autoscaler() == 2:
                status = _status()
                cluster, scaler = status.cluster_resource_state, status.autoscaling_state
                if asked_at is None and _lists(cluster.pending_gang_resource_requests, group):
                    asked_at = cluster.cluster_resource_state_version
                if asked_at is None or scaler.last_seen_cluster_resource_state_version <= asked_at:
                    if time.monotonic() > started + ANSWER_SECONDS:
                        raise RunError("The cluster's autoscaler doesn't answer. See monitor.log on the head.")
                    continue
                if _lists(scaler.infeasible_gang_resource_requests, group) and (not patient or _is_idle()):
                    return False
        connection.wait_for_unpacking()
        return True
    finally:
        ray.util.remove_placement_group(group)


def _lists(requests: Any, group: Any) -> bool:
    return any(group.id.hex() in request.details for request in requests)


def _is_idle() -> bool:
    free, present = ray.available_resources(), ray.cluster_resources()
    return all(free.get(name, 0) >= present.get(name, 0) for name in ("CPU", "GPU"))


def _status() -> Any:
    return GetClusterStatusReply.FromString(internal_kv.internal_kv_get_gcs_client().get_cluster_status(timeout_s=30))


def _autoscaler() -> int | None:
    """Its version, or None for a cluster of a fixed size. Ray runs one there too, to watch."""
    if is_autoscaler_v2():
        return 2 if any(node.instance_id for node in _status().cluster_resource_state.node_states) else None
    report = json.loads(internal_kv._internal_kv_get("__autoscaling_status") or "{}").get("autoscaler_report") or {}
    return 1 if any(not kind.startswith("node_") for kind in report.get("active_nodes", ())) else None
