# Port of LeRobot's cosine_decay_with_warmup, used for Pi0. optimizer.lr is its peak_lr.
_target_: harness.schedules.Pi0
warmup_steps: 5%
interval: step
offset: 0
decay_steps: null  # counted from 0; null is the run's length
decay_lr: 2.5e-6
