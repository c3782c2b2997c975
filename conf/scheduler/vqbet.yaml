# Port of LeRobot's schedule for VQ-BeT.
_target_: harness.schedules.VQBeT
warmup_steps: 5%
interval: step
offset: 0
vqvae_steps: 10%
num_cycles: 0.5
total_steps: null  # null is the run's length
