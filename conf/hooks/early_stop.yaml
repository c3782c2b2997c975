# End the run when trainer.monitor stops improving.
early_stop:
  _target_: harness.hooks.EarlyStop
  patience: 5  # evaluations
  min_delta: 0.0
