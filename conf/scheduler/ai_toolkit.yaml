# Port of ai-toolkit's lr_scheduler. Add lr_scheduler_params with +scheduler.params.NAME=...
_target_: harness.schedules.AIToolkit
warmup_steps: null  # 0, or 1000 for constant_with_warmup
interval: step
offset: 0
# cosine, cosine_with_restarts, step, constant, linear, constant_with_warmup, polynomial,
# piecewise_constant
name: cosine
params: {}
total_steps: null  # null is the run's length
