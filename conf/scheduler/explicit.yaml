# Absolute rates from exactly one source. The last rate holds.
_target_: harness.schedules.Explicit
warmup_steps: 0
interval: step
offset: 0
phases: null  # [[0.01, 5ep], [0.1, 50%]]
rates: null  # one for each interval
file: null  # a table of rates, or a log: CSV, JSON Lines, trainer_state.json or event files
rate_column: null  # the file's column of rates, where its name does not tell
step_column: null  # likewise, its column of steps or epochs
interpolate: null  # true joins the rows by lines, and false holds each; null goes by the file
stretch: false  # fit them to the run
peak: null  # rescale to this maximum
