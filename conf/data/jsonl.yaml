# @package _global_
# Your texts, prompts with completions, instructions or chats. It brings the settings of a fine-tune.
defaults:
  - override /task: next_token
  - override /model: huggingface
  - override /optimizer: adamw_finetune

data:
  _target_: harness.data.Jsonl
  path: null  # JSON Lines, JSON, CSV or Parquet: a file, a list, a folder, or a data set on the hub
  columns: null  # null goes by their names; or such as {prompt: question, completion: answer}
  tokenizer: null  # null is the model's
  max_length: null  # tokens in a row; null is what the model takes, up to 1,024
  add_eos: true  # learn to end each row
  tokens_per_example: null  # an average row's, for a duration in tokens
  batch_size: 8
  batch_ramp: null  # smaller batches first, such as [[16,10%],[32,20%]]
  limit: null
  val_path: null
  val_fraction: null  # null is 0.1, unless there is a val_path
  val_limit: 1024  # at most this many rows of each validation set
  extra_val: null  # more validation sets: {name: FILE}

trainer:
  duration: 3ep
