# @package _global_
# Each schedule at its own best peak, over three seeds. `refined` needs a pilot run's rates in
# ./refined.csv: scripts/shootout.py makes them and then runs this.
defaults:
  - override /contender: cosine

peak: 0.003

data:
  val_fraction: 0.2

sweep:
  tune: peak

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      contender: constant,linear,cosine,wsd,noam,refined,schedule_free
      peak: 0.001,0.003,0.01,0.03
      seed: 0,1,2
