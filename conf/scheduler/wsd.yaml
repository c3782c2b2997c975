# Warm up, hold, and cool down at the end. Runs that differ in the cooldown share the rest.
_target_: harness.schedules.WSD
warmup_steps: 5%
interval: step
offset: 0
cooldown_steps: 20%
cooldown_start: null  # in place of cooldown_steps: where the fall begins
shape: linear  # or cosine, sqrt
final_ratio: 0.0
