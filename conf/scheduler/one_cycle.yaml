# Up to optimizer.lr and down again, with the momentum opposite, as torch's OneCycleLR.
_target_: harness.schedules.OneCycle
warmup_steps: 30%
interval: step
offset: 0
div_factor: 25.0
final_div_factor: 10000.0
cycle_momentum: true
base_momentum: 0.85
max_momentum: 0.95
