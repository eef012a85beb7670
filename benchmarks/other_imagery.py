"""Trains on a real data set saved as named 16-bit GeoTIFFs,
and counts what the weights find in other forms of it.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from PIL import Image

from data_io import storage
from data_io.preparation.prepare import read_labelled
from data_io.scenes.opening import open_scene
from data_io.settings import DataSettings
from detectors.errors import InputError
from detectors.structures import Array
from ray_jobs.experiment import load_experiment
from ray_jobs.prediction.evaluation import evaluate
from ray_jobs.train import train

COLOURS, GAIN = ("red", "green", "blue"), 12
FORMS = ("as trained", "reversed", "offset", "reflectance", "reflectance with a scale", "double", "half")


def save(path: Path, image: Array, form: str, number: int) -> None:
    """Each scene gets ground of its own."""
    zoom = {"double": 2, "half": 0.5}.get(form, 1)
    size = [round(length * zoom) for length in image.shape[:0:-1]]
    method = Image.Resampling.BICUBIC if zoom > 1 else Image.Resampling.BOX
    pixels = np.array([Image.fromarray(band).resize(size, method) for band in image]).astype(np.uint16) * GAIN
    tags: dict[str, Any] = {"descriptions": COLOURS}
    if form == "reversed":
        pixels, tags = pixels[::-1], {"descriptions": COLOURS[::-1]}
    elif form == "offset":
        pixels, tags["offsets"] = pixels + 1000, [-1000] * 3
    elif form.startswith("reflectance"):
        pixels, tags["scales"] = (pixels / 1e4).astype(np.float32), [1 if form == "reflectance" else 1e4] * 3
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(1 / zoom, 0, 500_000, 0, -1 / zoom, 4e6 + 5000 * number)}
    with rasterio.open(path, "w", "GTiff", *size, 3, dtype=pixels.dtype, **place) as file:
        file.write(pixels)
        for name, value in tags.items():
            setattr(file, name, value)


def write_form(data: str, folder: Path, form: str, splits: tuple[str, ...]) -> None:
    source, _ = read_labelled(storage.locate(data), DataSettings())
    folder.mkdir()
    (folder / "classes.txt").write_text("\n".join(source.classes))
    for number, image in enumerate(source.images):
        if image.split in splits:
            (own := folder / str(image.split)).mkdir(exist_ok=True)
            with open_scene(image.file.uri) as scene:
                save(own / f"{number}.tif", scene.read(scene.extent).data, form, number)
            rows = (
                f"{source.classes.index(name)} {(x0 + x1) / 2} {(y0 + y1) / 2} {x1 - x0} {y1 - y0}\n"
                for name, (x0, y0, x1, y1) in zip(image.objects.names, image.objects.boxes, strict=True)
            )
            (own / f"{number}.txt").write_text("".join(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="8-bit colour imagery in the YOLO layout, with a validation split")
    parser.add_argument("--epochs", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        write_form(arguments.data, Path(scratch, "training"), FORMS[0], ("train", "val"))
        experiment = load_experiment("yolov8s", ["model.scale=n", f"recipe.epochs={arguments.epochs}"])
        weights = train(experiment, f"{scratch}/training", scratch, in_process=True, track=False).weights
        for form in FORMS:
            write_form(arguments.data, Path(scratch, form), form, ("val",))
            try:
                metrics = evaluate([weights], f"{scratch}/{form}", "all", home=scratch).metrics
                print(
                    f"{form}: recall {metrics.recall:.3f}, precision {metrics.precision:.3f}, mAP50 {metrics.map50:.3f}"
                )
            except InputError as error:
                print(f"{form}: refused. {error}")


if __name__ == "__main__":
    main()
