# @package _global_
# Your table of numbers and words, with a column to predict (the `huggingface` extra).
defaults:
  - override /task: auto
  - override /model: mlp

data:
  _target_: harness.data.Table
  path: null  # CSV, Parquet or JSON: a file, a list, a folder, or a data set on the hub
  target: null  # the column to predict
  features: null  # the columns to predict it from; null is all others but ids and free text
  ignore: null  # columns to leave out of those
  batch_size: 64
  batch_ramp: null  # smaller batches first, such as [[16,10%],[32,20%]]
  limit: null
  val_path: null
  val_fraction: null  # null is 0.1, unless there is a val_path
  val_limit: null  # at most this many rows of each validation set
  extra_val: null  # more validation sets: {name: FILE}
