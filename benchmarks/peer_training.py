"""Trains the peer's YOLOv8s for `benchmarks.throughput`: peer_training.py DATA.yaml OUT SIDE EPOCHS CORES."""

import sys

import torch
from ultralytics import YOLO, settings
from ultralytics.utils import USER_CONFIG_DIR

data, out, side, epochs, cores = sys.argv[1:]
settings.update({"sync": False, "mlflow": False, "raytune": False})
(USER_CONFIG_DIR / "Arial.ttf").touch()  # or it tries to download the font
model = YOLO("yolov8s.yaml")
model.add_callback("on_train_start", lambda _: torch.set_num_threads(int(cores)))  # it would leave one core idle
no_augmentation = dict.fromkeys(("mosaic", "hsv_h", "hsv_s", "hsv_v", "translate", "scale", "fliplr"), 0.0)
model.train(
    data=data,
    project=out,
    imgsz=int(side),
    epochs=int(epochs),
    batch=16,
    optimizer="SGD",
    iou=0.5,
    cache="ram",
    pretrained=False,
    plots=False,
    **no_augmentation,
)
