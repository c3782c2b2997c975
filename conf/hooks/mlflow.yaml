# Log to MLflow (the `mlflow` extra).
mlflow:
  _target_: harness.hooks.MLflow
  uri: null  # null is MLFLOW_TRACKING_URI, or else what `mlflow ui` opens here
  experiment: null  # null is MLFLOW_EXPERIMENT_NAME, or else lr-harness
  name: null  # null is the run folder's
  every: 1  # log one update in this many
