"""The files of runs and sweeps: folders, logs, pictures and checkpoints.

Only `checkpoint` imports torch, so that reading a run's results is quick.
"""
