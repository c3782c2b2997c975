# Every run starts from here. `--cfg job` shows the result of a command's overrides.
defaults:
  - _self_
  - task: classification
  - model: transformer
  - hooks: []
  - scheduler: cosine
  - optimizer: adamw
  - data: digits
  - contender: null
  - pilot: null
  - experiment: null

seed: 0
init_from: null  # a run folder, checkpoint or state dict to take weights from

trainer:
  duration: 600  # 500 (updates), 2ep, 1e5samples, 1e6tokens, or a time: 2h, 90min
  seconds_per_update: null  # turns a time into updates; null measures it as the run begins
  stop_at: null  # pause here; `resume` goes on to the end
  monitor: null  # such as val_loss:min; null is the task's choice
  eval_every: 1ep
  checkpoint_every: null
  checkpoint_minutes: auto  # 2, or more where saves would take over 3% of the time; null is never
  keep_checkpoints: 2  # the newest; the best stays too
  keep_at: null  # such as [25%,50%]: checkpoints that are never pruned, to branch from
  micro_batch_size: null
  grad_clip: ${if_pretrained:1.0,null}  # 1.0 for a pretrained model, and otherwise off
  log_grad_norm: false
  device: auto  # CUDA, else MPS, else the CPU
  precision: fp32  # or bf16, fp16
  compile: false
  threads: null
  tf32: null  # true lets CUDA multiply matrices in TensorFloat-32; null is torch's choice
  deterministic: null  # true allows only kernels that repeat to the bit
  shard: null  # true divides the weights and the optimizer's state among the ranks

hooks:
  progress:
    _target_: harness.hooks.Progress
    seconds: 10  # between lines, when the output is not a terminal
  tensorboard:
    _target_: harness.hooks.TensorBoard
    every: 1

sweep:
  share_prefixes: true
  rank_by: last  # or best
  tune: null  # a swept key: rank everything else at its own best value of it
  halving: null  # such as 3: train in rounds, and keep about a third of the settings each time

hydra:
  run:
    dir: outputs/${run_name:}
  sweep:
    dir: multirun/${run_name:}
  job_logging:
    handlers:
      file:
        delay: true
    loggers:  # these would print each request, file and font
      httpx: {level: WARNING}
      httpx2: {level: WARNING}
      matplotlib: {level: ERROR}
      numexpr: {level: WARNING}
      timm: {level: WARNING}
