# YOLO-DCAT: YOLOv5s with MDRC and SSCA in place of the backbone's five strided convolutions.
family: yolov5
mdrc: conv
attention: ssca
