# Language modelling: cross-entropy in nats a token, and perplexity.
_target_: harness.tasks.NextToken
target_key: labels  # for dict batches
shift_labels: null  # true if the labels are the input's tokens; null works it out
count: null  # what the loss is a mean over: examples or targets; null works it out
