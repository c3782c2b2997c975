"""Readers that check a run folder without the product's own."""

import csv
import json
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).parent.parent
TINY = [
    "model=mlp",
    "model.width=8",
    "data.limit=38",
    "data.batch_size=4",
    "trainer.duration=20",
    "trainer.device=cpu",
]
NOISY = ["model.dropout=0.2", "model.batch_norm=true", "data.crop_pad=1", "data.flip=true"]

NEEDED = {
    "custom": ["scheduler._target_=tests.user_code.Harmonic"],
    "explicit": ["scheduler.phases=[[0.01,3],[0.02,50%],[0.001,1]]"],
    "torch": [
        "scheduler.factory._target_=torch.optim.lr_scheduler.CosineAnnealingLR",
        "+scheduler.factory.T_max=7",
    ],
}
SCHEDULERS = sorted(path.stem for path in (ROOT / "conf/scheduler").glob("*.yaml"))


def option(name):
    return [f"scheduler={name}", *NEEDED.get(name, [])]


def own(train="Line,size:22", val="Line,size:9", duration=14):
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


class Outcome(NamedTuple):
    out: str
    err: str


def table(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def column(folder, name, file="steps.csv"):
    return [float(row[name]) for row in table(Path(folder, file))]


def result(folder):
    return json.loads(Path(folder, "result.json").read_text())


def checkpoints(folder):
    return sorted(Path(folder, "checkpoints").glob("step-*.pt"))


def last(folder):
    return torch.load(checkpoints(folder)[-1], weights_only=True, map_location="cpu")


def scalars(folder, tag):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(
        str(Path(folder, "tensorboard")), {"scalars": 0}, purge_orphaned_data=False
    )
    return [(event.step, event.value) for event in events.Reload().Scalars(tag)]


def plain(value):
    """Tensors as lists, so that == compares bit for bit."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value.to_dense().tolist() if isinstance(value, torch.Tensor) else value


def essence(folder):
    """All that a run computed, timings aside."""
    outcome = result(folder)
    best = Path(folder, "checkpoints", f"step-{outcome['best']['step']:08d}.pt")
    kept = ("step", "model", "evaluated_model", "optimizer", "scaler", "hooks", "progress")
    return {
        "steps": [{**row, "elapsed": None} for row in table(Path(folder, "steps.csv"))],
        "evals": table(Path(folder, "evals.csv")),
        "result": {**outcome, "elapsed": None, "computed_steps": None},
        "checkpoints": [plain({k: s[k] for k in kept}) for s in (last(folder), torch.load(best))],
    }


def assert_same_run(a, b):
    first, second = essence(a), essence(b)
    differing = [part for part in first if first[part] != second[part]]
    assert not differing, differing


def spawn(*arguments, module="harness", **options):
    return subprocess.Popen(
        [sys.executable, "-m", module, *map(str, arguments)],
        **{"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, **options},
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def finish(process, status=0):
    try:
        output = process.communicate(timeout=300)[0]
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def torchrun(*arguments, status=0, module="harness"):
    launcher = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return finish(spawn(*launcher, "-m", module, *arguments, module="tests.loopback"), status)


def wait_for(condition, seconds=200):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def hook(kind, **settings):
    """The override that adds a hook from user_code.py."""
    keys = "".join(f",{key}:{value}" for key, value in settings.items())
    return f"+hooks.{kind.lower()}={{_target_:tests.user_code.{kind}{keys}}}"
