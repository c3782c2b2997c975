# Port of diffusers' get_scheduler (LeRobot's "diffuser").
_target_: harness.schedules.Diffusers
warmup_steps: 0
interval: step
offset: 0
# linear, cosine, cosine_with_restarts, polynomial, constant, constant_with_warmup, piecewise_constant
name: cosine
total_steps: null  # null is the run's length
num_cycles: null  # cosine_with_restarts: 1
power: null  # polynomial: 1
lr_end: null  # polynomial: 1e-7
step_rules: null  # piecewise_constant, such as "1:100,0.1:300,0.01"
