# He et al.'s 20-layer CIFAR ResNet, with 1x1 projection shortcuts.
_target_: harness.models.ResNet
depth: 20
width: 16
