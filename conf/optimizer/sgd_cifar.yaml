# SGD as in the CIFAR recipe.
_target_: torch.optim.SGD
lr: 0.1
momentum: 0.9
nesterov: false
weight_decay: 1.0e-4
decay_norms_and_biases: null  # null is false for a pretrained model, and otherwise true
groups: {}  # such as {head: {match: head.*, lr_scale: 10, weight_decay: 0}}
layer_decay: null  # such as 0.75: each layer's rate, as a share of that of the layer above
head: null  # the output layer, for layer_decay and hooks=thaw; null works it out
