# @package _global_
# Your table with a column of text, and a class, number or text to predict from it.
defaults:
  - override /task: auto
  - override /model: huggingface
  - override /optimizer: adamw_finetune

data:
  _target_: harness.data.TextTable
  path: null  # CSV, Parquet or JSON: a file, a list, a folder, or a data set on the hub
  text: null  # the column to read, or a list of two for a pair
  target: null  # the column to predict
  tokenizer: null  # null is the model's
  max_length: null  # tokens in a text; null is what the model takes, up to 512 for an encoder
  batch_size: 16
  batch_ramp: null  # smaller batches first, such as [[16,10%],[32,20%]]
  limit: null
  val_path: null
  val_fraction: null  # null is 0.1, unless there is a val_path
  val_limit: null  # at most this many rows of each validation set
  extra_val: null  # more validation sets: {name: FILE}

trainer:
  duration: 3ep
