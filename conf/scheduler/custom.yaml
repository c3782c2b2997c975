# A Schedule of your own: set _target_, and add its fields with +scheduler.NAME=...
_target_: null
warmup_steps: 0
interval: step
offset: 0
