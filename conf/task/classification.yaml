# Cross-entropy and accuracy.
_target_: harness.tasks.Classification
label_smoothing: 0.0
target_key: labels  # for dict batches
