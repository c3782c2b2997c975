# Your images: a folder for each class, which may lie in train/, val/ and test/.
_target_: harness.data.ImageFolder
path: null
image_size: null  # resize and centre-crop to a square; required if sizes differ
memory_gb: 4  # decoded images past this are streamed
workers: 2  # for streaming
batch_size: 64
batch_ramp: null  # smaller batches first, such as [[16,10%],[32,20%]]
limit: null  # at most this many examples of each split
val_fraction: null  # null is 0.1 if there is no validation set; at 0 the test set validates
val_limit: null  # at most this many examples of each validation set
val_path: null  # class folders to validate on
extra_val: null  # more of those: {name: FOLDER}
crop_pad: 0
flip: false
mean: null  # null measures it on the training set
std: null
channels_last: true
