# @package _global_
defaults:
  - override /model: distilgpt2
  - override /data: dataset
  - override /task: own_loss
  - override /scheduler: wsd

data:
  train:
    _target_: windows.windows
    path: ???
    tokenizer: ${model.pretrained_model_name_or_path}
    length: 64
  val_fraction: 0.01
  batch_size: 4

optimizer:
  lr: 1e-4

trainer:
  duration: 20
  eval_every: 25%
  grad_clip: 1.0

hydra:
  job_logging:
    loggers:
      httpx: {level: WARNING}  # or each request to the hub is printed
