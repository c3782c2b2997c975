# CIFAR-10, downloaded on first use.
_target_: harness.data.Download
name: CIFAR10
path: null  # null is a per-user cache
batch_size: 128
batch_ramp: null  # smaller batches first, such as [[16,10%],[32,20%]]
limit: null  # at most this many examples of each split
val_fraction: null  # null is 0.1; at 0 the test set validates
val_limit: null  # at most this many examples of each validation set
crop_pad: 4
flip: true
mean: null  # null measures it on the training set
std: null
channels_last: true
