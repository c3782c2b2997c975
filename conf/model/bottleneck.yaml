# Nazaret and Blei's fixed-depth network: a stem and depth-1 bottleneck blocks.
_target_: harness.models.BottleneckNet
depth: 5
