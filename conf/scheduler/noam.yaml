# The original Transformer's schedule. It states its own rates, so optimizer.lr plays no part.
_target_: harness.schedules.Noam
warmup_steps: 100
interval: step
offset: 0
base_lr: 1.0
dim: null  # null is model.width
peak: null  # rescale to this maximum, in place of base_lr and dim
