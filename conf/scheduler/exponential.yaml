# Multiply by gamma at every interval, as torch's ExponentialLR.
_target_: harness.schedules.Exponential
warmup_steps: 0
interval: step
offset: 0
gamma: 0.995
