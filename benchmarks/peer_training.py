"""Trains with ultralytics: peer_training.py MODEL DATA.yaml OUT OPTIONS_AS_JSON CORES."""

import json
import sys
import time

import torch
from ultralytics import YOLO, settings
from ultralytics.engine.trainer import BaseTrainer
from ultralytics.utils import USER_CONFIG_DIR

name, data, out, options, cores = sys.argv[1:]
settings.update({"sync": False, "mlflow": False, "raytune": False})
(USER_CONFIG_DIR / "Arial.ttf").touch()  # or it tries to download the font
BaseTrainer.read_results_csv = lambda _: {}  # its only use of polars, which a bare GPU host lacks
marks: list[float] = []


def mark(_: object) -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    marks.append(time.perf_counter())


model = YOLO(f"{name}.yaml")
model.add_callback("on_train_start", lambda _: torch.set_num_threads(int(cores)))  # it would leave one core idle
model.add_callback("on_train_epoch_start", mark)
model.add_callback("on_train_epoch_end", mark)
fixed = {"batch": 16, "cache": "ram", "pretrained": False, "plots": False}
if torch.cuda.is_available():
    fixed |= {"amp": "bf16" if torch.cuda.is_bf16_supported(False) else False, "deterministic": False}
model.train(data=data, project=out, **fixed | json.loads(options))
print(json.dumps([end - start for start, end in zip(marks[::2], marks[1::2], strict=True)]))
