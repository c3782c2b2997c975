# Port of latent-diffusion's LambdaWarmUpCosineScheduler.
_target_: harness.schedules.LDMCosine
warmup_steps: 5%
interval: step
offset: 0
decay_steps: null  # counted from 0; null is the run's length
f_start: 1.0e-6
f_max: 1.0
f_min: 0.0
