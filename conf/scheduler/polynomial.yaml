# Fall as (1-p)^power from optimizer.lr.
_target_: harness.schedules.Polynomial
warmup_steps: 0
interval: step
offset: 0
decay_steps: null  # after warmup; null is the rest of the run
final_ratio: 0.0
power: 2.0
