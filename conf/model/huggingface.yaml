# A Hugging Face model (the `huggingface` extra). +model.NAME=... is for the hub or its config.
_target_: harness.models.HuggingFace
name: distilbert/distilgpt2  # or a folder; either may hold an adapter
head: null  # null is what the data needs; or causal, masked, seq2seq, classification, token_classification
dtype: float32  # or, for the frozen weights under LoRA, bfloat16 or float16
activation_checkpointing: false
lora:  # add others of peft's settings with +model.lora.NAME=...
  r: null  # null trains the whole model
  alpha: null  # null is r
  dropout: null
  target_modules: null  # all-linear, or a list; null is peft's choice, or else all-linear
