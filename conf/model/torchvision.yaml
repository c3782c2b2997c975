# Any torchvision classifier. Add its builder's arguments with +model.NAME=...
_target_: harness.models.from_torchvision
name: resnet18
pretrained: null  # true, or the name of a set of weights, such as IMAGENET1K_V2
