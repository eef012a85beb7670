# DCFF-YOLO: YOLOv8s with Context Convolution blocks, DySample, and CBAM in the neck.
family: yolov8
context: bottlenecks
upsample: dysample
neck_attention: cbam
