"""Runs the jobs that prepare a data set as Ray tasks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ray_jobs.cluster.connection import connection  # isort: split

import ray

from data_io.preparation.records import Job, run_job
from detectors.errors import InputError
from ray_jobs.cluster.capacity import ONE_CORE, require_room
from ray_jobs.cluster.shared_paths import require_shared


def run_on_cluster(jobs: Sequence[Job]) -> Iterator[None]:
    with connection():
        require_room(ONE_CORE)
        require_shared([job.images[0].file.uri for job in jobs], [jobs[0].out])
        task = ray.remote(run_job)
        pending = [task.remote(job) for job in jobs]
        while pending:
            [done], pending = ray.wait(pending)
            try:
                yield ray.get(done)
            except ray.exceptions.RayTaskError as error:
                raise (error.cause if isinstance(error.cause, InputError) else error) from None
