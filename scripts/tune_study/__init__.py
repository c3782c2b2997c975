"""The measurements of docs/tune.md. Start it with `python -m scripts.tune_study --help`."""
