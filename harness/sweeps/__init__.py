"""Sweeps: their jobs, restart and shared prefixes."""
