"""A run's default folder is named here. Configs read the name as `${run_name:}`."""

from __future__ import annotations

import hashlib
import os
import secrets
import sys
from datetime import datetime


def new_run_name() -> str:
    """Return a name that is unique to a run.

    Under torchrun it is the same on all ranks, and after torchrun restarts them.
    """
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return f"{datetime.now():%Y-%m-%d/%H-%M-%S}-{secrets.token_hex(3)}"
    identity = ascii([_torchrun_id(), sys.argv[1:]])
    return f"torchrun/{hashlib.sha256(identity.encode()).hexdigest()[:10]}"


def _torchrun_id() -> str | int | None:
    """Return something that tells this start of torchrun from any other."""
    run_id = os.environ["TORCHELASTIC_RUN_ID"]
    if run_id != "none":  # torchrun's default, when the user gave no id
        return run_id
    is_one_node = os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE")
    if is_one_node:
        return os.getppid()  # torchrun's agent, which outlives restarts
    return os.environ.get("SLURM_JOB_ID")
