# YOLOv8s: the baseline of DCFF-YOLO.
family: yolov8
