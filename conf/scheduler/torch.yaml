# Any LRScheduler class, torch's or your own. Add its arguments with +scheduler.factory.NAME=...
_target_: harness.schedules.Torch
warmup_steps: 0
interval: step
offset: 0
factory:
  _target_: null
  _partial_: true
