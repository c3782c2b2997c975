# A Hugging Face model (the `huggingface` extra). Change its config with +model.NAME=...
_target_: harness.models.HuggingFace
name: distilbert/distilgpt2  # or a folder
head: causal  # or masked, seq2seq, classification, token_classification
dtype: float32  # of the weights; or bfloat16, float16
activation_checkpointing: false
lora:  # add others of peft's settings with +model.lora.NAME=...
  r: null  # null trains the whole model
  alpha: null  # null is r
  dropout: null
  target_modules: null  # null is peft's choice for the architecture; or all-linear, or a list
