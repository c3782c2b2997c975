"""The command line has one module for each command, which parses, calls and prints.

Each has a `run(arguments)` that returns the exit status, and its docstring is its `--help`.
"""
