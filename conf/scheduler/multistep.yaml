# Multiply by gamma at each milestone, as torch's MultiStepLR.
_target_: harness.schedules.MultiStep
warmup_steps: 0
interval: step
offset: 0
milestones: [50%, 75%]
gamma: 0.1
