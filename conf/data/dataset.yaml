# Your own torch datasets, each given as {_target_: module.Class, ...}.
_target_: harness.data.Datasets
train: null  # map-style, or a stream with no length
val: null  # with neither val nor test, there are no evaluations
test: null
collate: null  # {_target_: module.function, _partial_: true}
val_collate: null  # in its place for the sets that are scored, as when collate applies Mixup
sampler: null  # {_target_: module.Class}; with `_partial_: true` it is called with train
batch_sampler: null  # the same, for one that gives whole batches; batch_size is then for scoring
drop_last: null  # true leaves out an epoch's short last batch
batch_size: 64
batch_ramp: null  # smaller batches first, such as [[16,10%],[32,20%]]
workers: 0
limit: null
val_fraction: null  # null is 0.1 if there is a test set and no val; at 0 the test set validates
val_limit: null  # at most this many examples of each validation set
extra_val: null  # more validation sets: {name: {_target_: ...}}
num_classes: null  # passed to a model that takes it
tokens_per_example: null  # for durations in tokens
