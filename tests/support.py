"""What most tests share: settings of tiny runs, readers of run folders, and child processes.

The readers use none of the package's own, so that a fault in those can't hide itself.
"""

import csv
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).parent.parent

# Overrides

TINY = [
    "model=mlp",
    "model.width=8",
    "data.limit=38",
    "data.batch_size=4",
    "trainer.duration=20",
    "trainer.device=cpu",
]
"""A run of 20 updates, 10 an epoch. An epoch's last batch is short."""

NOISY = ["model.dropout=0.2", "model.batch_norm=true", "data.crop_pad=1", "data.flip=true"]
"""Randomness and buffers, which a resume has to restore."""

SCHEDULERS = sorted(path.stem for path in (ROOT / "conf/scheduler").glob("*.yaml"))

REPRESENTATIVE_SCHEDULERS = [
    "cosine",  # a share of the peak
    "noam",  # rates of its own
    "explicit",  # lengths that are percentages
    "one_cycle",  # sets the momentum too
    "plateau",  # has state
    "chain",  # made of other schedules
    "torch",  # replays a torch class
    "custom",  # the user's class
]
"""One of each kind, for tests that train with a schedule but are about something else."""

_REQUIRED_OVERRIDES = {
    "custom": ["scheduler._target_=tests.user_code.Harmonic"],
    "explicit": ["scheduler.phases=[[0.01,3],[0.02,50%],[0.001,1]]"],
    "torch": [
        "scheduler.factory._target_=torch.optim.lr_scheduler.CosineAnnealingLR",
        "+scheduler.factory.T_max=7",
    ],
}


def option(name):
    """Return the overrides that choose a scheduler, with any setting that it can't do without."""
    return [f"scheduler={name}", *_REQUIRED_OVERRIDES.get(name, [])]


def own(train="Line,size:22", val="Line,size:9", duration=14):
    """Return the overrides for two datasets of user_code.py, each as `Class,argument:value`."""
    return [
        "data=dataset",
        f"data.train={{_target_:tests.user_code.{train}}}",
        f"data.val={{_target_:tests.user_code.{val}}}",
        "data.num_classes=1",
        "data.batch_size=4",
        f"trainer.duration={duration}",
        "trainer.eval_every=5",
        "optimizer.lr=0.05",
    ]


def hook(kind, **settings):
    """Return the override that adds a hook of user_code.py."""
    arguments = "".join(f",{key}:{value}" for key, value in settings.items())
    return f"+hooks.{kind.lower()}={{_target_:tests.user_code.{kind}{arguments}}}"


def tiny(*overrides):
    """Return `TINY` with these overrides, which replace those of the same keys."""
    return amended(TINY, *overrides)


def amended(settings, *overrides):
    """Return `settings` with these overrides, which replace those of the same keys."""
    keys = {override.partition("=")[0] for override in overrides}
    defaults = [override for override in settings if override.partition("=")[0] not in keys]
    return [*defaults, *overrides]


# Reading a run folder


def table(path):
    """Return the rows of a CSV file, as dicts of strings."""
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def column(folder, name, file="steps.csv"):
    """Return a column of one of a run's logs, as floats."""
    return [float(row[name]) for row in table(Path(folder, file))]


def result(folder):
    """Return what a run's result.json holds."""
    return json.loads(Path(folder, "result.json").read_text())


def checkpoints(folder):
    """Return the paths of a run's checkpoints, oldest first."""
    return sorted(Path(folder, "checkpoints").glob("step-*.pt"))


def last(folder):
    """Return what a run's newest checkpoint holds."""
    return _load(checkpoints(folder)[-1])


def _load(path):
    return torch.load(path, weights_only=True, map_location="cpu")


def scalars(folder, tag):
    """Return the (step, value) pairs that a run logged to TensorBoard under `tag`."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(
        str(Path(folder, "tensorboard")), {"scalars": 0}, purge_orphaned_data=False
    )
    return [(event.step, event.value) for event in events.Reload().Scalars(tag)]


# Comparing runs

UNCOMPARED_CHECKPOINT_KEYS = {
    "config",  # says how the run was asked for: where it paused, which hooks watched it
    "started_hooks",  # the names of that config's hooks. Their states, in `hooks`, are compared
    "signatures",  # of the code that this config names
    "cost",  # seconds, and the updates that this folder computed rather than took from another
}
"""What may differ between two runs that computed the same. Every other key must be equal."""


def plain(value):
    """Return `value` with its tensors as lists, so that == compares it bit for bit."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, torch.Tensor):
        return value.to_dense().tolist()
    return value


def essence(folder, ignoring=()):
    """Return all that a run computed: its logs, its result, and its last and best checkpoints.

    `ignoring` names keys to leave out of the result and the checkpoints.
    """
    outcome = result(folder)
    best_step = (outcome["best"] or outcome)["step"]  # with no validation set there is no best
    best = Path(folder, "checkpoints", f"step-{best_step:08d}.pt")
    uncompared = {*UNCOMPARED_CHECKPOINT_KEYS, *ignoring}
    return {
        "steps": [_without(row, ["elapsed"]) for row in table(Path(folder, "steps.csv"))],
        "evals": table(Path(folder, "evals.csv")),
        "result": _without(outcome, ["elapsed", "computed_steps", *ignoring]),
        "last checkpoint": plain(_without(last(folder), uncompared)),
        "best checkpoint": plain(_without(_load(best), uncompared)),
    }


def _without(mapping, keys):
    return {key: value for key, value in mapping.items() if key not in keys}


def assert_same_run(a, b, ignoring=()):
    """Assert that two run folders have the same `essence`, and name the parts that differ."""
    differing = _differing_keys(essence(a, ignoring), essence(b, ignoring))
    assert not differing, differing


def _differing_keys(first, second):
    """Return the dotted paths at which two nested dicts differ."""
    paths = []
    for key in first | second:
        if key not in first or key not in second:
            paths.append(str(key))
        elif isinstance(first[key], dict) and isinstance(second[key], dict):
            paths += [f"{key}.{path}" for path in _differing_keys(first[key], second[key])]
        elif first[key] != second[key]:
            paths.append(str(key))
    return paths


# Processes


class Outcome(NamedTuple):
    """What a command printed."""

    out: str
    err: str


def skip_fsync():
    """Make `os.fsync` do nothing in this process. Only a power cut could tell the difference."""
    os.fsync = lambda descriptor: None


def spawn(*arguments, module="harness", **options):
    """Start `python -m module` in a new interpreter. `options` go to `subprocess.Popen`.

    It takes seconds to import torch. Where start-up is not the point, use `tests.forking.fork`.
    """
    defaults = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.Popen(command, **defaults | options)


def finish(process, status=0):
    """Wait for a process, check its exit status, and return its output."""
    try:
        output, _ = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def free_port():
    """Return a port of the loopback interface on which nothing listens."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def torchrun(*arguments, status=0):
    """Run the harness on two ranks under the real torchrun, and return its output.

    Where torchrun is not the point, `tests.commands.on_two_ranks` is many times quicker.
    """
    launcher = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return finish(spawn(*launcher, "-m", "harness", *arguments, module="tests.loopback"), status)


def wait_for(condition, seconds=200):
    """Wait until `condition()` is true, and fail if that takes longer than `seconds`."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
