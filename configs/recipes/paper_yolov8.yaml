# `recipe=paper` for the YOLOv8 family: DCFF-YOLO, sections 4.2 and 4.3.
# The paper does not give the weight decay, the warm-up, the shape of the decay or the averaging.
recipe:
  epochs: 300
  batch: 16
  optimiser: sgd
  lr: 0.01
  momentum: 0.937
  weight_decay: 0.0005
  warmup_epochs: 3
  hold: 0.0
  decay: linear
  final_lr_ratio: 0.01
  ema: 0.05
  tiny_boxes: false
  nms_iou: 0.5
  crop: none
  object_share: 0.0
  full_size_share: 1.0
  mosaic: false
  zoom: [1.0, 1.0]
  shift: 0.0
  flips: none
  brightness: 0.0
