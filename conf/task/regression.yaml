# Predict numbers.
_target_: harness.tasks.Regression
criterion: mse  # or l1, huber
target_key: labels  # for dict batches
count: null  # what the loss is a mean over: examples or targets; null works it out
