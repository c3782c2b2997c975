# Log to Weights & Biases (the `wandb` extra). Null leaves a setting to its environment variable.
wandb:
  _target_: harness.hooks.WandB
  project: null
  entity: null
  name: null  # null is the run folder's
  group: null  # null is the sweep folder's
  tags: null
  mode: null  # or offline
  every: 1  # log one update in this many
