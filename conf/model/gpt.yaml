# A small language model, for data=text.
_target_: harness.models.GPT
width: 128
depth: 3
heads: 4
dropout: 0.0
norm: pre  # or post
