# @package _global_
# The CIFAR-10 recipe of Nazaret and Blei, "Variational Inference for Infinitely Deep Neural
# Networks" (ICML 2022), on a ResNet-20. Their own fixed-depth network is model=bottleneck.
defaults:
  - override /model: resnet20
  - override /scheduler: cifar_explicit
  - override /optimizer: sgd_cifar
  - override /data: cifar10

trainer:
  duration: 400ep

data:
  batch_size: 256
  val_fraction: 0.0  # the recipe trains on all 50,000 images, so the test set validates
  crop_pad: 4
  flip: true
  mean: [0.4914, 0.4822, 0.4465]
  std: [0.2023, 0.1994, 0.2010]
