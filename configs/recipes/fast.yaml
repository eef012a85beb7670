# The default: small crops at native resolution, most of them on an object, then whole chips.
recipe:
  epochs: 50
  batch: auto
  full_size_batch: auto
  optimiser: muon
  lr: auto
  momentum: 0.9
  weight_decay: 0.05
  warmup_epochs: 0.5
  hold: 0.4
  decay: linear
  final_lr_ratio: 0.01
  ema: 0.03
  tiny_boxes: true
  nms_iou: 0.5
  crop: auto
  object_share: 0.75
  full_size_share: 0.1
  mosaic: false
  zoom: [0.75, 1.3]
  shift: 0.0
  flips: all
  brightness: 0.2
