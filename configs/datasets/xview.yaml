# xView as the DCFF-YOLO paper uses it: three classes of small objects. The paper gives neither its
# class map nor its size limit, so compare the table that `satdet prepare` prints with its Table 1.
# The numbers are xView's type_id.
classes:
  vehicle: [17, 18, 19, 20, 21, 23, 24, 25, 26, 27, 28, 29, 32] # cars, buses and trucks; 33 to 38 run on rails
  ship: [40, 41, 42, 44, 45, 47, 49, 50, 51, 52]
  airplane: [11, 12, 13] # 15 is a helicopter
max_side: 64
pixel_size: native # the paper takes the images as they are
