# For a model that returns its own loss, as Hugging Face's do.
_target_: harness.tasks.OwnLoss
