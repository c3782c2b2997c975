# A timm model with its published weights (the `timm` extra). Add arguments with +model.NAME=...
_target_: harness.models.Timm
name: resnet18.a1_in1k  # or a repository on the hub, or a folder
pretrained: true
