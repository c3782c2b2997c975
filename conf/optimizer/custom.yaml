# Any optimizer class: set _target_, and add its arguments with +optimizer.NAME=...
_target_: null
lr: 0.003
groups: {}
