"""Build a run from its plan, and train, resume, branch, evaluate or export it.

Every way of training goes through `start.train`. It builds the `components` (data, task and
model), adds the optimizer and the hooks in `training`, and has `lifecycle.Run` tie those to a
folder.
"""
