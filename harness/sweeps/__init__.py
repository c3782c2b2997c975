"""Sweeps: job folders, restart, shared prefixes and the report."""
