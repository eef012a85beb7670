"""Trains YOLOv8s with satdet and with ultralytics in turn, on the same cores,
and prints the ratio of their speeds.

Both use the DCFF paper's recipe: SGD, no augmentation, validation after each epoch. The times are
the whole command's, from start-up and reading the images to the saved weights, and those of the
last epoch's steps.
"""

from __future__ import annotations

import argparse
import json
import shutil
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from benchmarks.commands import SATDET, measure, precisions, train_peer
from ray_jobs.store.runs import History, Run

NO_AUGMENTATION = dict.fromkeys(("mosaic", "hsv_h", "hsv_s", "hsv_v", "translate", "scale", "fliplr"), 0.0)
PAPER_RECIPE = {"optimizer": "SGD", "iou": 0.5, **NO_AUGMENTATION}


class Seconds(NamedTuple):
    """Those of the whole command, and of its last epoch's steps."""

    whole: float
    epoch: float


class Case(NamedTuple):
    """`data` is a folder in the YOLO layout, with a data.yaml."""

    data: Path
    side: int
    batch: int
    epochs: int

    def run_satdet(self, *extra: str) -> Seconds:
        settings = f"recipe.epochs={self.epochs}", f"recipe.batch={self.batch}", f"data.resize={self.side}", *extra
        with tempfile.TemporaryDirectory() as scratch:
            places = "--data", self.data / "data.yaml", "--home", f"{scratch}/home"
            command = "train", "yolov8s", *places, "--in-process", "--json", "recipe=paper", *settings
            done = measure(*SATDET, *command, scratch=scratch)
            history = Run(json.loads(done.output)["run"]).read(History)
        assert history is not None
        return Seconds(done.seconds, history.epochs[-1].train_seconds)

    def run_peer(self, python: str, extra: Mapping[str, object]) -> Seconds:
        options = {"imgsz": self.side, "epochs": self.epochs, "batch": self.batch, **PAPER_RECIPE, **extra}
        with tempfile.TemporaryDirectory() as scratch:
            copy = shutil.copytree(self.data, f"{scratch}/data")  # the peer writes beside the labels
            done = train_peer(python, "yolov8s", f"{copy}/data.yaml", options, scratch)
        return Seconds(done.seconds, json.loads(done.output.splitlines()[-1])[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder in the YOLO layout, with a data.yaml")
    parser.add_argument("--peer-python", default=sys.executable, help="an interpreter that has ultralytics")
    parser.add_argument("--side", type=int, default=640)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer-with", type=json.loads, default={}, help='more for the peer, as {"compile": true}')
    parser.add_argument("--with", dest="extra", nargs=argparse.REMAINDER, default=[], help="more for `satdet train`")
    arguments = parser.parse_args()

    case, ratios = Case(arguments.data, arguments.side, arguments.batch, arguments.epochs), defaultdict(list)
    for _ in range(arguments.rounds):
        ours = {each: case.run_satdet(f"precision={each}", *arguments.extra) for each in precisions()}
        peer = case.run_peer(arguments.peer_python, arguments.peer_with)
        print(f"ultralytics: {peer.whole:.0f} s, {peer.epoch:.1f} s an epoch")
        for precision, own in ours.items():
            ratios[precision].append(peer.whole / own.whole)
            print(
                f"satdet, {precision}: {own.whole:.0f} s ({peer.whole / own.whole:.2f}x), "
                f"{own.epoch:.1f} s an epoch ({peer.epoch / own.epoch:.2f}x)",
                flush=True,
            )
    for precision, each in ratios.items():
        print(f"{precision}: median {statistics.median(each):.2f}x, from {min(each):.2f}x to {max(each):.2f}x")


if __name__ == "__main__":
    main()
