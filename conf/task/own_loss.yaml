# For a model that returns its own loss, as Hugging Face's do.
_target_: harness.tasks.OwnLoss
count: null  # what the loss is a mean over: examples or targets; null works it out
