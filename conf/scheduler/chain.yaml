# Schedules in sequence, each fitted to its own phase.
_target_: harness.schedules.Chain
warmup_steps: 0
interval: step
offset: 0
phases:
  - duration: 30%
    schedule: {_target_: harness.schedules.Constant}
  - duration: null  # the rest
    schedule: {_target_: harness.schedules.Cosine}
