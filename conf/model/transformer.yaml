# A small transformer over an image's rows. Being post-norm, it needs warmup at high rates.
_target_: harness.models.Transformer
width: 64
depth: 2
heads: 4
dropout: 0.1
norm: post  # or pre
