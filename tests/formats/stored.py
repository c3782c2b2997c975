"""The folders that earlier releases stored, and what those releases computed."""

import json
import shutil
from pathlib import Path

import pytest

TOLERANCE = 1e-4
"""Another CPU, or another torch, rounds otherwise than the one that stored the folders."""


def copy_stored_folders(version):
    """Copy all that was stored in a format to the working directory."""
    shutil.copytree(Path(__file__).with_name(str(version)), ".", dirs_exist_ok=True)


def old_losses(name):
    """Return the losses of a run that its own release trained without a pause."""
    return pytest.approx(json.loads(Path("losses.json").read_text())[name], rel=TOLERANCE)
