# AdamW at a rate that pretrained weights bear, with no decay of norms and biases.
defaults:
  - adamw

lr: 2.0e-4
decay_norms_and_biases: false
