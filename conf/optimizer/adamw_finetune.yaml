# AdamW at a rate that pretrained weights bear.
defaults:
  - adamw

lr: 2.0e-4
