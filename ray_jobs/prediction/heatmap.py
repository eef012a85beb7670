"""The `heatmap` command:
a scene beside each network's feature response (the DCFF paper's Figure 13).
"""

from __future__ import annotations

from collections.abc import Sequence

import matplotlib
import numpy as np
from PIL import Image

from data_io import pictures, storage
from data_io.ownership import is_own_picture, require_replaceable, write_output
from data_io.scenes.opening import open_scene
from detectors.errors import InputError
from detectors.hardware import Hardware
from detectors.inference.heatmap import feature_response
from detectors.structures import Array, Truth
from ray_jobs.prediction.evaluation import titles
from ray_jobs.prediction.predictor import Predictor, weights_file

SIDE = 900
SHADE = 0.55


def draw_heatmap(weights: Sequence[str], location: str, out: str) -> str:
    """Each map is scaled to its own peak."""
    out, location = storage.locate(out), storage.locate(location)
    if storage.suffix(out) != ".png" or out == location:
        raise InputError("--out must be a .png file other than the scene.")
    require_replaceable(out, is_own_picture)
    files, panels, nothing = [weights_file(each) for each in weights], list[Image.Image](), Truth.join([])
    for name, file in zip(titles(files), files, strict=True):
        image, heat = _response(Predictor.load(file, Hardware.detect(precision="float32")), location)
        colours = matplotlib.colormaps["turbo"](np.sqrt(heat / max(heat.max(), 1e-30)), bytes=True)[..., :3]
        panels = panels or [pictures.panel(image, nothing, storage.name(location), SIDE)]
        panels.append(pictures.panel(Image.blend(image, Image.fromarray(colours), SHADE), nothing, name, SIDE))
    write_output(out, [pictures.sheet(panels, [], columns=min(len(panels), 3))])
    return out


def _response(predictor: Predictor, location: str) -> tuple[Image.Image, Array]:
    preprocessing, model = predictor.preprocessing, predictor.model.requires_grad_(False)
    with open_scene(location, preprocessing.variable) as scene:
        overview = pictures.Overview(scene.extent, SIDE)
        heat = np.zeros(overview.image.size[::-1], np.float32)
        for tile in predictor.drawn(predictor.tiles(scene), overview):
            window, pixels = tile.in_scene, tile.pixels
            images, [extent] = preprocessing.framed([pixels], tile.side)
            own = extent.of(feature_response(model, predictor.hardware.network_input(images, model.device)))
            place = overview.place(window)
            shrunk = Image.fromarray(own).resize((place.width, place.height), Image.Resampling.BILINEAR)
            np.maximum(place.of(heat), np.asarray(shrunk), out=place.of(heat))
    return overview.image, heat
