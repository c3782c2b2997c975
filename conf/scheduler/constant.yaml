# Hold optimizer.lr.
_target_: harness.schedules.Constant
warmup_steps: 0
interval: step
offset: 0
