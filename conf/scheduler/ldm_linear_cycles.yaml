# Port of latent-diffusion's LambdaLinearScheduler. A list gives one value a cycle.
_target_: harness.schedules.LDMLinearCycles
warmup_steps: 5%
interval: step
offset: 0
cycle_lengths: [50%, 50%]
f_start: 1.0e-6
f_max: 1.0
f_min: 0.0
