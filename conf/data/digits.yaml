# 1,797 handwritten digits of 8x8 pixels (Alpaydin and Kaynak, CC BY 4.0), shipped in the package.
_target_: harness.data.Digits
batch_size: 64
batch_ramp: null  # smaller batches first, such as [[16,10%],[32,20%]]
limit: null  # at most this many examples of each split
val_fraction: null  # null is 0.1; at 0 the test set validates
val_limit: null  # at most this many examples of each validation set
crop_pad: 0
flip: false
mean: null  # null measures it on the training set
std: null
channels_last: true
