"""The `export` command."""

from __future__ import annotations

from itertools import islice

from data_io import storage
from data_io.ownership import require_replaceable, write_output
from data_io.scenes.opening import find_imagery, open_scene
from detectors.errors import InputError
from detectors.hardware import Hardware
from detectors.inference.onnx import to_onnx
from ray_jobs.prediction.predictor import Predictor, load_weights, weights_file
from ray_jobs.store.runs import Run

CHECKED_WINDOWS = 3
METADATA_ENTRY = b"\n\x06satdet\x12"
"""How protobuf writes the key under which the graph holds the weights' header."""


def export_onnx(weights: str, scene: str | None, out: str) -> dict[str, object]:
    """The parity check uses `scene`,
    or else an image of the source that the weights were trained on.
    """
    out = storage.locate(out)
    if storage.suffix(out) != ".onnx":
        raise InputError(f"--out must end in .onnx, not {storage.name(out)}.")
    require_replaceable(out, lambda graph: METADATA_ENTRY in graph, first=None)
    loaded = load_weights(file := weights_file(weights))
    predictor = Predictor(loaded, Hardware("cpu", "float32"))
    if scene is None and (run := Run.holding(file)):
        scene = run.example
    if scene is None or not storage.exists(storage.locate(scene)):
        raise InputError(
            f"The export is checked on real input, and {scene or 'the training data'} is not here. Pass a SCENE."
        )
    with open_scene(find_imagery([scene])[0], predictor.preprocessing.variable) as opened:
        windows = [tile.pixels for tile in islice(predictor.tiles(opened), CHECKED_WINDOWS)]
    if not windows:
        raise InputError(f"{opened.uri} has no valid pixel. Pass another SCENE.")
    exported = to_onnx(loaded, predictor.preprocessing.framed(windows)[0])
    write_output(out, [exported.graph])
    return {"out": out, "scene": opened.uri, "box_error": exported.box_error, "score_error": exported.score_error}
