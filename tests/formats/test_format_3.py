"""What was stored in format 3 must open in every later release. The folder 3/ is never remade.

Beside the paused runs, losses.json says how their own release ended them.
"""

import json
from pathlib import Path

import pytest

from tests.formats.stored import copy_stored_folders, old_losses
from tests.support import column, result


@pytest.fixture(autouse=True)
def _stored_folders():
    copy_stored_folders(version=3)


def test_a_paused_run_passes_its_check_and_keeps_its_record_and_its_held_out_rows(cli):
    assert Path("run/expected_losses.json").is_file()
    said = cli("resume", "run")
    assert "resuming at step 6" in said.out
    assert not said.err
    assert column("run", "loss") == old_losses("run")
    assert result("run")["findings"]["head"] == ["head.weight", "head.bias"]
    assert result("run")["validated_on"] == "val"


def test_a_paused_sweep_keeps_its_jobs(cli):
    cli("resume", "sweep")
    names = [name for name in json.loads(Path("losses.json").read_text()) if "/" in name]
    assert names == sorted(path.parent.as_posix() for path in Path("sweep").glob("*/config.yaml"))
    for name in names:
        assert column(name, "loss") == old_losses(name)
