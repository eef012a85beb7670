# `recipe=paper` for the YOLOv5 family. The YOLO-DCAT paper gives no recipe; its authors use YOLOv5's stock one.
recipe:
  epochs: 100
  batch: 16
  optimiser: sgd
  lr: 0.01
  momentum: 0.937
  weight_decay: 0.0005
  warmup_epochs: 3
  hold: 0.0
  decay: cosine
  final_lr_ratio: 0.01
  ema: 0.05
  tiny_boxes: false
  nms_iou: 0.6
  crop: none
  object_share: 0.0
  full_size_share: 1.0
  mosaic: true
  zoom: [0.5, 1.5]
  shift: 0.1
  flips: horizontal
  brightness: 0.0
data:
  resize: 640
