# Stay high for longer than a line, then drop: (1-p)/(1-d p).
_target_: harness.schedules.Rex
warmup_steps: 0
interval: step
offset: 0
decay_steps: null  # after warmup; null is the rest of the run
final_ratio: 0.0
d: 0.5
