# Absolute rates from exactly one source. The last rate holds.
_target_: harness.schedules.Explicit
warmup_steps: 0
interval: step
offset: 0
phases: null  # [[0.01, 5ep], [0.1, 50%]]
rates: null  # one for each interval
file: null  # a CSV file of rates: a row an interval, or placed by a step or epoch column
interpolate: null  # true joins the rows by straight lines; otherwise each holds until the next
stretch: false  # fit them to the run
peak: null  # rescale to this maximum
