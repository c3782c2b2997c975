# torch's Muon for hidden matrices and AdamW for the rest, under one schedule.
_target_: harness.optim.Muon
lr: 0.003
weight_decay: 0.01
momentum: 0.95  # Muon's
betas: [0.9, 0.999]  # AdamW's
adamw_match: ["*embed*", head.*]  # 2-D parameters that go to AdamW all the same
decay_norms_and_biases: null  # null is false for a pretrained model, and otherwise true
groups: {}  # such as {head: {match: head.*, lr_scale: 10, weight_decay: 0}}
layer_decay: null  # such as 0.75: each layer's rate, as a share of that of the layer above
head: null  # the output layer, for layer_decay and hooks=thaw; null works it out
