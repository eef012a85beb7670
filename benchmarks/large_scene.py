"""Times the merging of 200,000 boxes,
and `predict` on a synthetic 20,000 px GeoTIFF with its peak memory.
"""

from __future__ import annotations

import argparse
import json
import tempfile
import time

import numpy as np
import rasterio

from benchmarks.commands import SATDET, measure
from data_io import storage
from data_io.synthetic.ground import ground_scene
from data_io.tiling import tiles
from detectors import boxes as box_ops
from detectors.inference.seams import merge_tiles
from detectors.structures import Detections, Window

SIDE, PATTERN, OBJECTS = 20_000, 1000, 200_000


def time_merging(side: int, tile: int = 800, overlap: int = 80) -> None:
    random, found = np.random.default_rng(0), {}
    boxes = box_ops.from_centres(random.uniform(20, side - 20, (OBJECTS, 2)), random.uniform(8, 20, (OBJECTS, 2)))
    for window in tiles(Window(0, 0, side, side), tile, overlap):
        inside = boxes[((boxes[:, 2:] > window[:2]) & (boxes[:, :2] < window[2:])).all(axis=1)]
        own = (box_ops.clip(inside, window) - window[:2] * 2).astype(np.float32)
        found[window] = Detections(own, random.random(len(own), np.float32), np.zeros(len(own), np.int64))
    started = time.perf_counter()
    merged = merge_tiles(found, overlap)
    pieces = sum(map(len, found.values()))
    print(f"{len(found)} tiles, {pieces:,} boxes merged to {len(merged):,} in {time.perf_counter() - started:.2f} s")


def write_scene(path: str) -> None:
    """In strips, which is the harder layout to read by window."""
    strip = np.tile(np.asarray(ground_scene(np.random.default_rng(0), PATTERN)[0]).transpose(2, 0, 1), SIDE // PATTERN)
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(0.3, 0, 500_000, 0, -0.3, 4_000_000)}
    with (
        rasterio.Env(GDAL_CACHEMAX=64),
        rasterio.open(path, "w", "GTiff", SIDE, SIDE, 3, dtype="uint8", **place) as file,
    ):
        for top in range(0, SIDE, PATTERN):
            file.write(strip, window=((top, top + PATTERN), (0, SIDE)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", help="for 8-bit colour, such as the demo's")
    parser.add_argument("--remote", help="an s3:// folder to copy the scene to, and read it from as well")
    arguments = parser.parse_args()
    time_merging(SIDE)
    time_merging(3000)
    with tempfile.TemporaryDirectory() as scratch:
        write_scene(path := f"{scratch}/large.tif")
        scenes = [path]
        if arguments.remote:
            scenes.append(storage.join(arguments.remote, "large.tif"))
            filesystem, target = storage.filesystem(scenes[-1])
            filesystem.put_file(path, target)
        for scene in scenes:
            done = measure(
                *SATDET,
                "predict",
                arguments.weights,
                scene,
                "--out",
                f"{scratch}/found.geojson",
                "--json",
                scratch=scratch,
            )
            count = json.loads(done.output)["detections"]
            print(f"{scene}: {done.seconds:.0f} s, {done.megabytes:,.0f} MiB, {count:,} boxes")
            storage.remove(scene)


if __name__ == "__main__":
    main()
