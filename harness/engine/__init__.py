"""The training loop, one update, and evaluation.

The engine uses the model, the task and the hooks only through their public methods. Whatever has
to be found out by looking into them is found by `harness.checks`, and handed to the engine.
"""
