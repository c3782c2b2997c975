# Cut the rate when a metric stalls, as torch's ReduceLROnPlateau.
_target_: harness.schedules.Plateau
warmup_steps: 0
interval: step
offset: 0
monitor: val_loss
mode: null  # as in trainer.monitor, if that is the same metric; else min, or max for an accuracy
factor: 0.5
threshold: 0.01  # relative
patience: 5  # evaluations
cooldown: 0  # evaluations to sit out after a cut
final_ratio: 0.0  # the cuts stop here
schedule: null  # what the cuts multiply; add one with +scheduler@scheduler.schedule=cosine
