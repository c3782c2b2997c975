# @package _global_
# Which warmup, at which peak? Four by four, over three seeds.
data:
  val_fraction: 0.2

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      scheduler.warmup_steps: 0,10,50,200
      optimizer.lr: 0.001,0.003,0.01,0.03
      seed: 0,1,2
