# Classification, regression or generation, by what the data's target column holds.
_target_: harness.tasks.Automatic
class_weights: null  # for classes: balanced, a list, or {name: weight}
label_smoothing: null
scores: null  # for classes: null is [f1]
criterion: null  # for numbers: null is mse; or l1, huber
