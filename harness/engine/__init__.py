"""The loop and its parts. `hook`, `trainer` and `protocols` import without torch."""
