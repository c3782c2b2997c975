# A multilayer perceptron on the flattened input.
_target_: harness.models.MLP
width: 128
depth: 1  # hidden layers
dropout: 0.0
batch_norm: false
