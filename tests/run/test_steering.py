"""Batch ramps, and the examples and rates that a branch goes on with."""

from collections import defaultdict
from itertools import chain
from pathlib import Path

import pytest

from tests.commands import all_on_two_ranks
from tests.support import (
    NOISY,
    assert_same_run,
    checkpoints,
    column,
    last,
    own,
    plain,
    result,
    table,
)

RAMP = "data.batch_ramp=[[2,25%],[3,25%]]"


def numbered(train="Numbered", duration="3ep"):
    """Return the overrides of a run that notes which examples each update has."""
    return [
        *own(train, "Numbered", duration),
        "model=mlp",
        "+model.input_shape=[1]",
        "trainer.device=cpu",
        "task=custom",
        "task._target_=tests.user_code.Noting",
    ]


def seen():
    """Return the examples of each update since the last call."""
    updates = defaultdict(list)
    for line in Path("seen").read_text().splitlines():
        step, number = map(int, line.split())
        updates[step].append(number)
    Path("seen").unlink()
    return [updates[step] for step in sorted(updates)]


def joined(batches):
    return list(chain.from_iterable(batches))


def sizes(batches):
    return [len(batch) for batch in batches]


def test_a_ramp_reads_each_example_once_an_epoch_in_the_order_of_a_fixed_batch(cli):
    cli(*numbered(), "hydra.run.dir=fixed")
    order = joined(seen())
    cli(*numbered(), RAMP, "trainer.micro_batch_size=2", "hydra.run.dir=ramped")
    batches = seen()
    assert joined(batches) == order
    # A quarter of 3 epochs is 17.25 examples, and half is 34.5.
    assert sizes(batches) == [2] * 9 + [3, 2] + [3] * 4 + [4, 4, 3] + [4] * 5 + [3]
    assert column("ramped", "batch_size") == [2] * 9 + [3] * 6 + [4] * 9
    assert column("ramped", "epoch") == [0] * 11 + [1] * 7 + [2] * 6
    assert "batch_size" not in table("fixed/steps.csv")[0]


def test_a_ramp_has_the_same_examples_in_each_update_on_two_ranks(cli):
    overrides = [*numbered(duration=12), "data.batch_ramp=[[2,3],[5,2]]"]
    cli(*overrides, "hydra.run.dir=one")
    alone = seen()
    all_on_two_ranks([*overrides, "hydra.run.dir=two"])
    assert [set(batch) for batch in seen()] == [set(batch) for batch in alone]
    assert column("two", "loss") == pytest.approx(column("one", "loss"), rel=1e-5)


@pytest.mark.parametrize("stop_at", [1, 9, 11, 16, 20])
def test_a_ramped_run_resumes_to_the_same_bits(cli, train, stop_at):
    overrides = [
        *NOISY,
        "trainer.duration=2ep",
        "data.batch_ramp=[[2,25%],[5,40%]]",
        "data.limit=40",
    ]
    train("paused", *overrides, f"trainer.stop_at={stop_at}")
    cli("resume", "paused")
    assert_same_run("paused", train("straight", *overrides))
    assert column("paused", "epoch", "evals.csv") == [1, 2]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_follows_a_ramp_through_a_resume(cli, workers):
    overrides = [*numbered("NumberedStream", "40samples"), "data.batch_ramp=[[2,25%],[3,15%]]"]
    cli(*overrides, f"data.workers={workers}", "hydra.run.dir=straight")
    batches = seen()
    assert sizes(batches) == [2] * 5 + [3] * 2 + [4] * 6
    if not workers:
        assert joined(batches) == list(range(40))
    cli(*overrides, f"data.workers={workers}", "trainer.stop_at=5", "hydra.run.dir=paused")
    cli("resume", "paused", "trainer.stop_at=6")
    cli("resume", "paused")
    assert seen() == batches


def test_preview_shows_the_batch(cli):
    said = cli(
        "preview", "trainer.duration=100", "data.batch_ramp=[[16,10%],[32,20%]]", "--csv=a.csv"
    )
    assert column(".", "batch_size", "a.csv") == [16] * 10 + [32] * 20 + [64] * 70
    assert "batch_size" in said.out


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.batch_ramp=[16,10%]", "data.batch_ramp[0]: must be [batch size, duration]"),
        ("data.batch_ramp=[[0,10%]]", "data.batch_ramp[0]: must be at least 1"),
        ("data.batch_ramp=[[2,5tokens]]", "data.batch_ramp[0]: counts tokens"),
        ("data.batch_ramp=[[1,5]]", "batch norm needs two"),
        ("trainer.keep_at=[50]", "trainer.keep_at: 50 is past the run's end"),
    ],
)
def test_a_bad_setting_is_refused(train, override, message):
    train("run", override, "model.batch_norm=true", status=2)
    assert message in train.said.err


def test_kept_checkpoints_outlast_pruning_and_a_resume_without_the_key(cli, train):
    train("run", "trainer.keep_checkpoints=1", "trainer.checkpoint_every=1", "trainer.stop_at=2")
    cli("resume", "run", "trainer.keep_at=[25%,7]", "trainer.stop_at=9")
    cli("resume", "run")
    saved_steps = {int(path.stem.removeprefix("step-")) for path in checkpoints("run")}
    assert saved_steps == {5, 7, 20, result("run")["best"]["step"]}
    assert "no checkpoint at step 6" in cli("branch", "run", "--at=30%", status=2).err


def test_a_branch_with_another_batch_goes_on_from_the_same_example(cli):
    cli(*numbered(), "trainer.keep_at=2", "hydra.run.dir=trunk")
    order = joined(seen())
    cli(
        "branch", "trunk", "--at=2", "data.batch_size=10", "trainer.stop_at=5", "hydra.run.dir=wide"
    )
    cli("resume", "wide")
    batches = seen()
    assert joined(batches) == order[8:]
    assert sizes(batches) == [10, 5, 10, 10, 3, 10, 10, 3]
    cli("branch", "wide", "data.batch_size=23", "trainer.duration=92samples", "hydra.run.dir=wider")
    assert [sorted(batch) for batch in seen()] == [list(range(23))]


@pytest.mark.parametrize(
    ("train", "other", "expected"),
    [("Numbered", "Numbered,first:100", 23), ("NumberedStream", "NumberedStream,first:100", 24)],
)
def test_a_branch_reads_other_data_from_its_start(cli, train, other, expected):
    cli(*numbered(train, 3), "hydra.run.dir=trunk")
    seen()
    data = f"++data.train={{_target_:tests.user_code.{other}}}"
    cli("branch", "trunk", data, "trainer.duration=9", "trainer.stop_at=5", "hydra.run.dir=other")
    cli("resume", "other")
    assert sorted(joined(seen())) == [*range(100, 100 + expected)]


def test_a_branch_keeps_the_ramp_and_another_seed_changes_only_what_follows(cli, train):
    train("trunk", RAMP, "scheduler=constant")
    cli("branch", "trunk", "trainer.duration=80", "hydra.run.dir=longer")
    straight = train(
        "straight", "data.batch_ramp=[[2,5],[3,5]]", "scheduler=constant", "trainer.duration=80"
    )
    assert plain(last("longer")["model"]) == plain(last(straight)["model"])
    cli("branch", "trunk", "trainer.duration=80", "seed=1", "hydra.run.dir=seeded")
    assert column("seeded", "loss")[:20] == column(straight, "loss")[:20]
    assert column("seeded", "loss")[20] != column(straight, "loss")[20]


def test_a_cooldowns_start_or_length_replaces_the_parents(cli, train):
    train("trunk", "scheduler=wsd", "scheduler.cooldown_steps=0", "optimizer.lr=0.004")
    cli("branch", "trunk", "scheduler.cooldown_start=22", "trainer.duration=24", "hydra.run.dir=a")
    cli("branch", "a", "scheduler.cooldown_steps=2", "trainer.duration=27", "hydra.run.dir=b")
    assert column("b", "lr")[21:] == pytest.approx([0.004, 0.004, 0.002, 0.004, 0.004, 0.002])


def test_halving_judges_branches_from_where_they_leave_the_trunk(cli, train):
    train("trunk", "scheduler=constant")
    cli(
        "branch",
        "trunk",
        "-m",
        "trainer.duration=40",
        "optimizer.lr=1e-6,1e-5,1e-4,1e-2,2e-2",
        "sweep.halving=3",
        "hydra.sweep.dir=many",
    )
    assert sorted(result(run)["step"] for run in Path("many").glob("lr-*")) == [25] * 3 + [40] * 2


def test_a_plain_branch_of_a_ramped_trunk_keeps_plateaus_count(cli, train):
    plateau = ["scheduler=plateau", "scheduler.patience=3", "scheduler.threshold=0.5"]
    train("trunk", RAMP, *plateau, "trainer.eval_every=1", "trainer.keep_at=[7]")
    cli("branch", "trunk", "--at=7", "hydra.run.dir=again")
    assert column("again", "lr") == column("trunk", "lr") and len({*column("trunk", "lr")}) > 2


def test_a_point_to_keep_that_the_run_has_passed_is_named(train, cli):
    train("run", "trainer.stop_at=2")
    err = cli("resume", "run", "trainer.keep_at=[1]").err
    assert "trainer.keep_at: step 1 is past, and has no checkpoint" in err
