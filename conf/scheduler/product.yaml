# The first schedule, times each of the others taken at a peak of 1.
_target_: harness.schedules.Product
warmup_steps: 0
interval: step
offset: 0
schedules:
  - {_target_: harness.schedules.CosineRestarts}
  - {_target_: harness.schedules.Linear}
