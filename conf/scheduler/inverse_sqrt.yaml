# Warm up to optimizer.lr, then fall as 1/sqrt(step), for runs with no set end.
_target_: harness.schedules.InverseSqrt
warmup_steps: 5%
interval: step
offset: 0
