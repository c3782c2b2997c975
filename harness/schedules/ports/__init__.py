"""Ports of other projects' schedules, which give the original's numbers, quirks included."""
