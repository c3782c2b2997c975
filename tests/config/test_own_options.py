"""The user's option comes before ours of the same name."""

import json
from pathlib import Path

import pytest

from tests.formats.stored import copy_stored_folders
from tests.support import column


@pytest.fixture(autouse=True)
def _users_conf():
    Path("conf/optimizer").mkdir(parents=True)
    for name in ("adam", "adamw"):
        Path(f"conf/optimizer/{name}.yaml").write_text("_target_: torch.optim.SGD\nlr: 0.25\n")
    Path("conf/config.yaml").write_text("another: application\n")


def test_the_users_option_is_taken_and_their_config_yaml_is_not(train):
    constant = ["scheduler=constant", "scheduler.warmup_steps=0", "trainer.duration=2"]
    train("run", "--config-dir=conf", "optimizer=adam", *constant)
    assert column("run", "lr") == [0.25, 0.25]


def test_a_sweep_that_began_with_ours_keeps_it(cli):
    copy_stored_folders(version=2)
    jobs = set(Path("sweep").glob("*/config.yaml"))
    cli("-m", "--config-dir=conf", *json.loads(Path("sweep/sweep.json").read_text())["overrides"])
    assert set(Path("sweep").glob("*/config.yaml")) == jobs
