"""Signals, kills, damaged checkpoints and a full disk."""

import json
import os
import random
import resource
import signal
import subprocess
from pathlib import Path

import pytest
import torch

from harness import InputError
from harness.store import checkpoint
from tests.forking import fork
from tests.support import (
    TINY,
    assert_same_run,
    checkpoints,
    column,
    finish,
    hook,
    plain,
    result,
    wait_for,
)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2"])
def test_a_signal_finishes_the_update_and_saves_once(cli, train, name):
    Path("armed").touch()
    run = train("run", hook("Signal", step=7, name=name), status=128 + getattr(signal, name))
    assert [path.name for path in checkpoints(run)] == ["step-00000008.pt"]
    assert (result(run)["status"], column(run, "step")[-1]) == ("stopped", 7)
    assert "resuming at step 8" in cli("resume", run).out
    assert_same_run(run, train("straight"))


def test_the_resume_command_works_when_pasted(train):
    Path("armed").touch()
    run = train("-it's é $(touch x) `a` [b], *", hook("Signal", step=7, name="SIGTERM"), status=143)
    command = train.said.out.split("  resume  ")[1].strip()
    subprocess.run(command, shell=True, check=True, capture_output=True)
    assert result(run)["status"] == "finished" and not Path("x").exists()


def test_a_second_interrupt_leaves_at_once():
    Path("armed").touch()
    finish(fork(*TINY, hook("Signal", step=7, name="SIGINT", times=2), "hydra.run.dir=run"), 130)
    assert not checkpoints("run")


def test_a_live_folder_is_refused_and_a_dead_ones_lock_is_not(train):
    Path("hold").touch()
    first = fork(*TINY, hook("Hold", step=12), "hydra.run.dir=run")
    try:
        wait_for(lambda: list(Path().glob("held-*")))
        train("run", hook("Hold", step=12), status=2)
        assert "in use by another process" in train.said.err
    finally:
        first.kill()
        first.communicate()
    Path("hold").unlink()
    assert_same_run(train("run", hook("Hold", step=12)), train("straight"))


@pytest.mark.parametrize(
    "damage",
    [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[:900] + bytes([b[900] ^ 4]) + b[901:]],
)
def test_a_damaged_checkpoint_is_named_and_passed_over(cli, train, damage):
    run = train("run", "trainer.stop_at=15")
    newest = checkpoints(run)[-1]
    newest.write_bytes(damage(newest.read_bytes()))
    said = cli("resume", run)
    assert "step-00000015.pt" in said.err and "resuming at step 10" in said.out
    assert_same_run(run, train("straight"))


def test_no_flipped_bit_is_ever_read_as_other_numbers():
    path = Path("state.pt")
    state = {"step": 3, "model": {"w": torch.arange(1.0, 9)}}
    torch.save(state, path)
    intact = path.read_bytes()
    directory = intact.index(b"PK\x01\x02")  # no checksum covers the archive's own index
    positions = random.Random(0).sample(range(8 * directory), 500)
    positions += range(8 * directory, 8 * len(intact))
    for position in positions:
        byte, bit = divmod(position, 8)
        damaged = bytearray(intact)
        damaged[byte] ^= 1 << bit
        path.write_bytes(damaged)
        try:
            assert plain(checkpoint.load(path)) == plain(state), (byte, bit)
        except checkpoint.Damaged:
            continue


def test_when_every_checkpoint_is_damaged_nothing_is_overwritten(cli, train):
    run = train("run", "trainer.stop_at=5")
    checkpoints(run)[0].write_bytes(b"junk")
    assert "every checkpoint is damaged" in cli("resume", run, status=2).err
    assert len(column(run, "step")) == 5


def test_a_full_disk_is_a_clear_error_and_spares_earlier_checkpoints(cli, train):
    run = train("run", "model.width=512", "trainer.stop_at=12")
    before = {path: path.read_bytes() for path in checkpoints(run)}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        said = cli("resume", run, status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "could not write" in said.err and "step-00000020.pt: File too large" in said.err
    assert {path: path.read_bytes() for path in (run / "checkpoints").iterdir()} == before
    cli("resume", run)
    assert_same_run(run, train("straight", "model.width=512"))


def test_a_newer_format_is_refused(cli, train):
    run = train("run", "trainer.stop_at=15")
    torch.save({**torch.load(checkpoints(run)[-1]), "format": 99}, checkpoints(run)[-1])
    assert "has format 99" in cli("resume", run, status=2).err
    (run / "result.json").write_text(json.dumps({"format": 99}))
    assert "result.json: has format 99" in cli("resume", run, status=2).err


def test_a_checkpoint_that_holds_code_is_not_run():
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("made",)

    torch.save({"model": Payload()}, "bad.pt")
    with pytest.raises(InputError, match="holds code"):
        checkpoint.read(Path("bad.pt"))
    assert not Path("made").exists()


def test_runs_killed_at_random_instants_end_as_the_straight_one():
    assert "6 kills" in finish(fork("--kills=6", module="scripts.kill_test"))


def test_a_save_syncs_the_logs_then_the_file_then_its_folder(train, monkeypatch):
    """So a power cut leaves no checkpoint that is half written, or ahead of its logs."""
    run = Path("run")
    saved = run / "checkpoints/step-00000005.pt"
    syncs = []

    def note_sync(descriptor):
        synced = os.fstat(descriptor)
        for path in run.rglob("*"):
            if os.path.samestat(synced, path.stat()):
                syncs.append((path.name, synced.st_size, saved.exists()))

    monkeypatch.setattr(os, "fsync", note_sync)
    train(run, "trainer.stop_at=5", "trainer.eval_every=5")

    # Each is synced with all its bytes written, and only the folder after the rename.
    expected = [
        ("steps.csv", (run / "steps.csv").stat().st_size, False),
        ("evals.csv", (run / "evals.csv").stat().st_size, False),
        (f".{saved.name}.partial", saved.stat().st_size, False),
        ("checkpoints", saved.parent.stat().st_size, True),
    ]
    assert [sync for sync in syncs if sync in expected][-4:] == expected
