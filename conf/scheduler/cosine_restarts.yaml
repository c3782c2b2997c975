# A cosine that starts again, as torch's CosineAnnealingWarmRestarts.
_target_: harness.schedules.CosineRestarts
warmup_steps: 0
interval: step
offset: 0
period: 25%
period_mult: 1
final_ratio: 0.0
