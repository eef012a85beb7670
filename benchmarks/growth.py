"""Times what could grow faster than its input, at two sizes that are ten times apart.

The inputs are synthetic.
"""

from __future__ import annotations

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from datetime import datetime, timedelta
from pathlib import Path

import h5py
import numpy as np
import rasterio
from PIL import Image

from benchmarks.commands import SATDET, measure
from data_io.preparation.prepare import prepare
from data_io.scenes.opening import open_scene
from data_io.synthetic.ground import ground_scene
from data_io.tiling import tiles

ROWS, BANDS, TILE = 1600, 8, 800


def one_name(folder: Path, count: int) -> Callable[[], object]:
    random = np.random.default_rng(0)
    for number in range(count):
        (own := folder / f"source/scene_{number}").mkdir(parents=True)
        Image.fromarray(random.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(own / "image.png")
        (own / "image.txt").write_text("0 0.5 0.5 0.3 0.3")
    return lambda: prepare(folder / "source", folder / "out")


def lone_granules(folder: Path, count: int) -> Callable[[], object]:
    starts = (datetime(2020, 1, 1) + timedelta(minutes=6 * number) for number in range(count))
    paths = [folder / f"VNP02DNB.A{start:%Y%j.%H%M}.002.1.nc" for start in starts]
    for path in paths:
        with h5py.File(path, "w") as file:
            file["observation_data/DNB_observations"] = np.ones((32, 32), np.float32)

    def look_for_partners() -> None:
        for path in paths:
            with open_scene(path) as scene:
                assert not scene.on_map

    return look_for_partners


def striped(folder: Path, width: int) -> Callable[[], object]:
    rows = np.tile(np.random.default_rng(0).integers(64, size=(BANDS, 16, 1000), dtype=np.uint16), width // 1000)
    with rasterio.open(folder / "a.tif", "w", "GTiff", width, ROWS, BANDS, dtype="uint16", compress="deflate") as file:
        for top in range(0, ROWS, 16):
            file.write(rows, window=((top, top + 16), (0, width)))

    def read_tiles() -> None:
        with open_scene(folder / "a.tif") as scene:
            for window in tiles(scene.extent, TILE, 0):
                scene.read(window)

    return read_tiles


def predict(weights: str, folder: Path, side: int, count: int, out: str) -> None:
    """At a confidence of 0, so that every window has thousands of boxes."""
    (scenes := folder / "scenes").mkdir()
    pixels = np.tile(
        np.asarray(ground_scene(np.random.default_rng(0), 1000)[0]).transpose(2, 0, 1), (side // 1000,) * 2
    )
    for number in range(count):
        place = {"crs": "EPSG:32633", "transform": rasterio.Affine(1, 0, 500_000, 0, -1, 4e6 + 2 * side * number)}
        with rasterio.open(scenes / f"{number}.tif", "w", "GTiff", side, side, 3, dtype="uint8", **place) as file:
            file.write(pixels)
    done = measure(
        *SATDET, "predict", weights, scenes, "--out", folder / out, "--confidence", "0", "--json", scratch=str(folder)
    )
    found = json.loads(done.output)["detections"]
    print(
        f"predict, {count} x {side} px: {found:,} boxes, {done.seconds:.0f} s, {done.megabytes:.0f} MiB",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", help="for 8-bit colour, such as the demo's: then it measures `predict` instead")
    parser.add_argument("--scenes", nargs="+", default=["1x1000", "100x1000", "1x10000"], help="counts and sides")
    parser.add_argument("--out", default="found.geojson")
    arguments = parser.parse_args()
    for count, side in (map(int, each.split("x")) for each in arguments.scenes if arguments.weights):
        with tempfile.TemporaryDirectory() as folder:
            predict(arguments.weights, Path(folder), side, count, arguments.out)
    for case, size in () if arguments.weights else ((one_name, 800), (lone_granules, 1000), (striped, 24_000)):
        for amount in (size, 10 * size):
            with tempfile.TemporaryDirectory() as folder:
                work, started = case(Path(folder), amount), time.perf_counter()
                work()
                print(f"{case.__name__}, {amount:,}: {time.perf_counter() - started:.2f} s", flush=True)


if __name__ == "__main__":
    main()
