# Any optimizer class: set _target_, and add its arguments with +optimizer.NAME=...
_target_: null
lr: 0.003
decay_norms_and_biases: null  # null is false for a pretrained model, and otherwise true
groups: {}
layer_decay: null  # such as 0.75: each layer's rate, as a share of that of the layer above
head: null  # the output layer, for layer_decay and hooks=thaw; null works it out
