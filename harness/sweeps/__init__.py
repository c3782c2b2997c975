"""A sweep trains many jobs in one folder. Start at `run_sweep`, in sweep.py.

Only hydra_sweep.py, launchers.py, starts.py and search.py need a live Hydra. They are what the
command line plugs into `run_sweep`.
"""
