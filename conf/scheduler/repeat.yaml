# One schedule again and again, times gamma each round.
_target_: harness.schedules.Repeat
warmup_steps: 0
interval: step
offset: 0
period: 25%
gamma: 1.0
schedule: {_target_: harness.schedules.Linear}
