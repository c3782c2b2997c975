"""The lowest layer: files, signals, process settings, CSV parsing and the like.

Nothing here knows of runs or schedules.
"""
