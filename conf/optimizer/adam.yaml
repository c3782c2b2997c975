# Adam. Its weight decay is added to the gradient.
_target_: torch.optim.Adam
lr: ${if_huggingface:2.0e-4,0.003}  # the first is for model=huggingface
betas: [0.9, 0.999]
eps: 1.0e-8
weight_decay: 0.0
decay_norms_and_biases: null  # null is false for a pretrained model, and otherwise true
groups: {}  # such as {head: {match: head.*, lr_scale: 10, weight_decay: 0}}
layer_decay: null  # such as 0.75: each layer's rate, as a share of that of the layer above
head: null  # the output layer, for layer_decay and hooks=thaw; null works it out
