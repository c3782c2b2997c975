"""Compare runs: rank their settings over seeds, and present the ranking.

`entries` reads the run folders, `columns` finds the settings that differ, and `ranking` groups the
runs into `rows` and orders them. `write` then saves the ranking as a CSV file, a picture, a web
page and TensorBoard's HParams, and `text` formats it for the terminal.
"""
