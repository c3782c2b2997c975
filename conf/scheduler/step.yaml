# Multiply by gamma every step_size, as torch's StepLR.
_target_: harness.schedules.Step
warmup_steps: 0
interval: step
offset: 0
step_size: 34%
gamma: 0.1
