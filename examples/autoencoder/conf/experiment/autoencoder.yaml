# @package _global_
defaults:
  - override /model: custom
  - override /task: custom

model: {_target_: autoencoder.Autoencoder}
task:
  _target_: autoencoder.Adversarial
  start: ${optimizers.discriminator.start}

optimizers:
  discriminator:
    match: task.discriminator.*
    optimizer: {_target_: torch.optim.Adam, lr: 0.001, betas: [0.5, 0.9]}
    scheduler: {_target_: harness.schedules.WSD, warmup_steps: 0, cooldown_steps: 20%}
    loss: discriminator_loss
    start: 200
    every: 1

trainer:
  duration: 600
  eval_every: 100
  monitor: val_error:min

hooks:
  decoded: {_target_: autoencoder.Decoded}
