"""Against Ray's real autoscaler, from a head with no CPU and no worker."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from infra.autoscaled import autoscaled
from ray_jobs.store.home import Home
from ray_jobs.tracking import Tracker
from tests import making

ROOT = Path(__file__).parents[2]
SWEEP = ("sweep", "dcff_ablation", "model.scale=n", "recipe.epochs=1", "recipe.batch=4", "variants=[baseline]")
NODES = """
import json, ray
ray.init(logging_level="error")
nodes = [node["Alive"] for node in ray.nodes() if not node["Resources"].get("node:__internal_head__")]
groups = [(group["strategy"], list(group["bundles"].values())) for group in ray.util.placement_group_table().values()]
print(json.dumps({"alive": nodes, "groups": groups}))
"""


@contextmanager
def cluster(folder, *shape, **options):
    with autoscaled(folder, *shape, **options) as client:
        yield os.environ | client


def state(environment):
    output = subprocess.check_output([sys.executable, "-c", NODES], env=environment, text=True)
    return json.loads(next(line for line in output.splitlines() if line.startswith('{"')))


def test_gpu_nodes_that_are_down_are_started_and_a_trial_is_one_of_them(dataset, tmp_path):
    """The nodes declare GPUs that they lack, so a check of them fails."""
    places = "--data", dataset.uri, "--home", tmp_path / "home"
    with cluster(tmp_path, {"CPU": 4, "GPU": 4}, 1) as environment:
        done = making.satdet(*SWEEP, *places, "precision=bfloat16", "--dry-run", env=environment)
        assert "Waiting for the cluster to start a GPU node" in done.stderr
        assert "5 trial(s) take 4 workers on one node, each with 1 GPU and 1 core(s). 1 run at once, and" in done.stdout
        refused = making.satdet("train", "dcff", *places, "precision=bfloat16", "workers=8", env=environment, expect=2)
        assert "cannot grow to hold 8 workers" in refused.stderr
        unusable = making.satdet("train", "dcff", *places, env=environment, expect=2).stderr
        assert "A GPU is expected here" in unusable and "\x1b" not in unusable and "RayTaskError" not in unusable


@pytest.mark.drill
def test_a_fixed_cluster_waits_for_gpu_nodes_that_are_down():
    script = """
import time
from ray.cluster_utils import Cluster
from ray_jobs.background import in_background
from ray_jobs.cluster.capacity import nodes_with, start_first_node
cluster = Cluster(initialize_head=True, connect=True, head_node_args={"num_cpus": 1, "num_gpus": 0})
kinds = [start_first_node(None)[0]]
cluster.remove_node(cluster.add_node(num_gpus=1), allow_graceful=True)
while nodes_with("GPU"):
    pass
waiting = in_background(lambda: start_first_node(None))
time.sleep(2)
cluster.add_node(num_gpus=1)
print(*kinds, waiting.result(30)[0])
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.split()[-2:] == ["cpu", "cuda"] and "GPU nodes are down" in done.stderr, done.stderr


@pytest.mark.drill
def test_each_trial_asks_ray_train_for_one_nodes_gpus(dataset, tmp_path):
    places = "--data", dataset.uri, "--home", tmp_path / "home"
    with cluster(tmp_path, {"CPU": 2, "GPU": 2}, 1, idle_seconds=300) as environment:
        done = making.satdet(*SWEEP, *places, "precision=bfloat16", "seeds=[0]", env=environment, expect=1)
        assert ["STRICT_PACK", [{"CPU": 1, "GPU": 1}] * 2] in state(environment)["groups"]
        assert "at least one CUDA device" in done.stderr, "the nodes lack the GPUs that they declare"


@pytest.mark.drill
def test_jobs_grow_an_empty_cluster_and_let_it_shrink(scenes, tmp_path):
    home = tmp_path / "home"
    with cluster(tmp_path, {"CPU": 1}, 2, idle_seconds=20, dashboard=True) as environment:

        def job(*arguments):
            ray = Path(sys.executable).with_name("ray"), "job", "submit", "--working-dir", ".", "--"
            command = [*ray, "python", "-m", "ray_jobs", *map(str, arguments), "--json"]
            client = environment | {"RAY_ADDRESS": environment["DASHBOARD"]}
            done = subprocess.run(command, cwd=ROOT, env=client, capture_output=True, text=True)
            assert done.returncode == 0, done.stdout + done.stderr
            return json.loads(next(line for line in done.stdout.splitlines() if line.startswith('{"'))), done.stdout

        def shrink():
            while any(alive := state(environment)["alive"]):
                pass
            return len(alive)

        outcome, log = job(*SWEEP, "--data", scenes, "--home", home, "seeds=[0,1,2]")
        assert "Waiting for the cluster to start a node." in log
        assert "| baseline | 3 |" in Path(outcome["sweep"], "report.md").read_text()
        tracker = Tracker(Home.at(home))
        assert [view.info.status for view in tracker.client.search_runs([tracker.experiment])] == ["FINISHED"] * 4
        assert shrink() >= 2

        weights, images = outcome["trials"][0]["run"], Path(scenes).parent / "images"
        assert job("predict", weights, images, "--out", tmp_path / "found.csv")[0]["scenes"] == 13
        assert job("evaluate", weights, "--data", scenes, "--home", home)[0]["scenes"] == 5
        before = shrink()
        assert job("train", "dcff", "--data", scenes, "--home", home, *making.QUICK, "workers=2")[0]["epoch"] == 2
        assert shrink() >= before + 2
