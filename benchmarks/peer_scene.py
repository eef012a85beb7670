"""Runs SAHI and ultralytics for `benchmarks.scene`:
peer_scene.py WEIGHTS SCENE TILE OVERLAP CONFIDENCE CORES.

The peer's network gets satdet's YOLOv8 weights, so any difference in AP comes from tiling, merging
and precision.
"""

import json
import re
import sys
import time

import torch
from safetensors import safe_open
from sahi import AutoDetectionModel
from sahi.predict import get_sliced_prediction
from ultralytics import YOLO, settings
from ultralytics.nn.tasks import DetectionModel

BLOCKS = "0.0 1.0 1.1 2.0 2.1 3.0 3.1 4.0 4.1 4.2"
NECK = {
    "top_down.1": 12,
    "top_down.0": 15,
    "downsamplers.0": 16,
    "bottom_up.0": 18,
    "downsamplers.1": 19,
    "bottom_up.1": 21,
}
RENAMED = {
    **{rf"^backbone\.stages\.{block}\.": f"model.{number}." for number, block in enumerate(BLOCKS.split())},
    **{rf"^neck\.{block}\.": f"model.{number}." for block, number in NECK.items()},
    r"^head\.box_branches": "model.22.cv2",
    r"^head\.class_branches": "model.22.cv3",
    r"\.units\.(\d+)\.0\.": r".m.\1.cv1.",
    r"\.units\.(\d+)\.1\.": r".m.\1.cv2.",
    r"\.enter\.": ".cv1.",
    r"\.mix\.": ".cv2.",
    r"\.norm\.": ".bn.",
}


def peers_name(name: str) -> str:
    for ours, theirs in RENAMED.items():
        name = re.sub(ours, theirs, name)
    return name


weights, scene, tile, overlap, confidence, cores = sys.argv[1:]
settings.update({"sync": False})
with safe_open(weights, "pt") as file:
    header, names = json.loads(file.metadata()["satdet"]), file.keys()
    state = {peers_name(name): file.get_tensor(name) for name in names if not name.startswith("satdet.")}
layout = f"yolov8{header['spec']['scale']}.yaml"
peer = YOLO(layout)
peer.model = DetectionModel(layout, nc=len(header["classes"]), verbose=False).eval()
peer.model.model[9].cv1.act = torch.nn.SiLU()
peer.model.load_state_dict({"model.22.dfl.conv.weight": peer.model.model[22].dfl.conv.weight, **state})
device = "cuda:0" if torch.cuda.is_available() else "cpu"
peer.overrides |= {"iou": header["nms_iou"], "max_det": 10_000, **({} if device == "cpu" else {"quantize": 16})}
model = AutoDetectionModel.from_pretrained(
    "ultralytics", model=peer, device=device, image_size=int(tile), confidence_threshold=float(confidence)
)
ratio = int(overlap) / int(tile)
tuned = {
    "overlap_height_ratio": ratio,
    "overlap_width_ratio": ratio,
    "perform_standard_pred": False,
    "postprocess_type": "NMS",
}
results = {}
for name, options in (("warm-up", tuned), ("SAHI, tuned", tuned), ("SAHI, defaults", {})):
    torch.set_num_threads(int(cores))  # the peer lowers it when it first predicts
    started = time.perf_counter()
    found = get_sliced_prediction(scene, model, int(tile), int(tile), verbose=0, **options).object_prediction_list
    seconds = time.perf_counter() - started
    results[name] = (
        seconds,
        [[*map(float, each.bbox.to_xyxy()), float(each.score.value), each.category.id] for each in found],
    )
del results["warm-up"]
print(json.dumps(results))
