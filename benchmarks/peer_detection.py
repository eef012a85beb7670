"""Prints ultralytics' boxes for each picture, in the order of their names:
peer_detection.py WEIGHTS FOLDER SIDE.
"""

import json
import sys

from ultralytics import YOLO

weights, folder, side = sys.argv[1:]
results = YOLO(weights).predict(folder, imgsz=int(side), conf=0.001, max_det=3000, verbose=False)
print(json.dumps([result.boxes.data.tolist() for result in sorted(results, key=lambda result: result.path)]))
