# Fall along half a cosine from optimizer.lr.
_target_: harness.schedules.Cosine
warmup_steps: 0
interval: step
offset: 0
decay_steps: null  # after warmup; null is the rest of the run
final_ratio: 0.0
