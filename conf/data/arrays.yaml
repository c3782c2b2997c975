# Your .npz file with x_train, y_train, x_test and y_test. Images are uint8 NHWC.
_target_: harness.data.Arrays
path: null
batch_size: 64
batch_ramp: null  # smaller batches first, such as [[16,10%],[32,20%]]
limit: null  # at most this many examples of each split
val_fraction: null  # null is 0.1 if there is no x_val; at 0 the test set validates
val_limit: null  # at most this many examples of each validation set
extra_val: null  # more validation sets: {name: FILE}
crop_pad: 0
flip: false
mean: null  # null measures it on the training set
std: null
channels_last: true
