# He et al.'s CIFAR ResNet at any depth.
_target_: harness.models.ResNet
depth: 32  # 6n+2
width: 16
