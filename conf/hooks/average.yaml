# Evaluate a moving average of the weights.
average:
  _target_: harness.hooks.WeightAverage
  decay: 0.99  # 1 is the plain mean of all updates
  refresh_batches: 20  # for batch-norm statistics
