# Nazaret and Blei's rates for CIFAR-10 (ICML 2022). The last one holds.
_target_: harness.schedules.Explicit
warmup_steps: 0
interval: step
offset: 0
phases: [[0.01, 5ep], [0.1, 195ep], [0.01, 100ep], [0.001, 100ep]]
stretch: false  # fit the phases to the run
peak: null  # rescale to this maximum
