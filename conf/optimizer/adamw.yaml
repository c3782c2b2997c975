# Adam with decoupled weight decay.
_target_: torch.optim.AdamW
lr: 0.003
betas: [0.9, 0.999]
eps: 1.0e-8
weight_decay: 0.01
groups: {}  # such as {head: {match: head.*, lr_scale: 10, weight_decay: 0}}
layer_decay: null  # such as 0.75: each layer's rate, as a share of that of the layer above
head: null  # the output layer, for layer_decay and hooks=thaw; null works it out
