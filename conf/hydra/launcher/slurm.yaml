# Run a sweep's jobs as a SLURM array that saves and requeues at the time limit (the `slurm` extra).
defaults:
  - submitit_slurm

timeout_min: 240
signal_delay_s: 120
max_num_timeout: 20
