"""All that looks into the user's code, and the checks that come before training.

A run goes through them in this order:

1. `plan` refuses bad settings before torch is loaded.
2. `train_state` finds the modules and the state that the model and the task hold.
3. `probes` calls the model on a few `samples`, inside a `trial` that leaves no trace. What it
   learns goes into one record, `harness.engine.findings.Findings`, which the rest reads.
4. `optimizer`, `hooks` and `sharding` check those parts as they are built.
5. `preflight` tries one batch, so that what would fail an epoch later is refused now.
"""
