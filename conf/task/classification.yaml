# Cross-entropy and accuracy.
_target_: harness.tasks.Classification
label_smoothing: 0.0
target_key: labels  # for dict batches
class_weights: null  # balanced, a list, or {name: weight}
scores: null  # any of [f1, precision, recall, balanced_accuracy, auroc] (the `scores` extra)
count: null  # what the loss is a mean over: examples or targets; null works it out
