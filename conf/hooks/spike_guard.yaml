# Skip an update whose gradient is not finite, or is far above the recent ones.
spike_guard:
  _target_: harness.hooks.SpikeGuard
  factor: 10  # times the largest gradient norm in the window
  window: 100  # updates
  patience: 10  # this many skips in a row end the run
