# Port of the per-epoch cosine used with PyDGN.
_target_: harness.schedules.PyDGNCosine
warmup_steps: 0
interval: epoch
offset: 0
num_cycles: 0.5
total_steps: null  # null is the run's length
