"""Spreads prediction over a cluster with Ray Data."""

from __future__ import annotations

import logging
import pickle
from collections.abc import Iterator, Sequence

from ray_jobs.cluster.connection import connection  # isort: split

import ray.data

from data_io.findings import Searched
from ray_jobs.cluster.capacity import any_device, cluster_machines
from ray_jobs.cluster.resources import Placement
from ray_jobs.cluster.shared_paths import require_shared
from ray_jobs.prediction.scenes import PredictionJob, PredictionSettings

SCENES_PER_TASK = 8
MOST_NODES = 64


def predict_on_cluster(options: PredictionSettings, uris: Sequence[str]) -> Iterator[Searched]:
    """One actor for each GPU, or for each core. Findings come in any order."""
    with connection():
        machines = cluster_machines(any_device(), None)
        require_shared(uris)
        each = Placement(1, 1, int(machines.hardware.kind == "cuda"))
        # A further node is asked for only if its actors would have a task's worth of scenes each.
        wanted = min(machines.with_more(MOST_NODES).slots(each), len(uris) // SCENES_PER_TASK)
        actors = min(max(machines.slots(each), wanted), len(uris))
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        tasks = min(max(len(uris) // SCENES_PER_TASK, 4 * actors), len(uris))
        findings = ray.data.from_items(list(uris), override_num_blocks=tasks).map_batches(
            PredictionJob,
            batch_size=None,
            fn_constructor_args=(options,),
            compute=ray.data.ActorPoolStrategy(min_size=1, initial_size=actors, max_size=actors),
            num_cpus=1,
            num_gpus=each.gpus,
        )
        for row in findings.iter_rows():
            yield pickle.loads(row["searched"])
