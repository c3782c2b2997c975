"""The run folder: write it, read it, plot it. Nothing here imports torch."""
