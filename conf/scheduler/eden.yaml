# Fall with both updates and epochs, as in icefall and VALL-E.
_target_: harness.schedules.Eden
warmup_steps: 5%
interval: step
offset: 0
lr_batches: 5000
lr_epochs: 4
