"""The one way into a run. `start.train` is where every command and `fit` arrive."""
