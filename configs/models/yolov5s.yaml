# YOLOv5s v6, with its anchor head: the baseline of YOLO-DCAT.
family: yolov5
