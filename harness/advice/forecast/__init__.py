"""Forecast the loss of an untried schedule from a few tried ones. Nothing here imports torch.

In the order of the work:

- `log_sources` reads other trainers' logs, as `log_options` says. `log_tables` takes the losses
  and the rates from them, with `loss_columns`, `log_updates` and any `stated_schedule`.
- `sources` turns those and run folders into `curves`.
- `refusals` rejects curves that the law does not hold for.
- `law` is the formula for the loss, `age_bins` makes it cheap to compute, and `fitting` fits it.
- `forecaster` applies it to a schedule, with a `band` that `doubts` widen.
- `best_schedule` searches for the schedule with the lowest forecast.
- `candidates`, `from_logs`, `figure` and `pilots` serve the command line.
"""
