"""The harness against a plain loop, Ignite and Lightning: `python -m scripts.benchmark`."""
