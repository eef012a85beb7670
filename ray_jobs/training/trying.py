"""Runs a model with the user's parts once on the driver,
so that a mistake in them shows before any worker starts.
"""

from __future__ import annotations

import traceback

import torch

from detectors.build import build_model
from detectors.errors import InputError
from detectors.heads.base import square_grids
from ray_jobs.terminal import log
from ray_jobs.training.plan import Plan

SIDE = 64


def try_out(plan: Plan) -> None:
    bands, parts = plan.preprocessing.bands, " and ".join(map(str, plan.parts.names))
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            model = build_model(plan.model, bands, len(plan.dataset.manifest.classes)).eval()
            grids = model(torch.rand(2, bands, SIDE, SIDE)).grids
    except InputError:
        raise
    except Exception as error:
        log.debug("The model failed.", exc_info=True)
        own = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if frame.filename.endswith(tuple(plan.parts.files))
        ]
        where = f" at {own[-1].filename}, line {own[-1].lineno}" if own else ""
        raise InputError(
            f"The model with {parts} fails{where}: {type(error).__name__}: {error}\n--verbose shows the traceback."
        ) from error
    if list(grids) != square_grids(SIDE, len(grids)):
        found, wanted = ([grid.width for grid in each] for each in (grids, square_grids(SIDE, len(grids))))
        raise InputError(
            f"With {parts}, an image of {SIDE} px gives maps of {found} px, where the head needs {wanted}."
        )
