"""Two ranks that each hold the whole model, against one process."""

from pathlib import Path

import pytest

from harness.engine.feed import BatchSplit
from tests.commands import all_on_two_ranks, run_module_on_two_ranks
from tests.forking import fork
from tests.support import (
    NOISY,
    TINY,
    assert_same_run,
    column,
    finish,
    free_port,
    hook,
    own,
    result,
    tiny,
    torchrun,
)


@pytest.mark.parametrize("size", [1, 2, 7, 64])
@pytest.mark.parametrize(("ranks", "micro"), [(1, None), (1, 3), (2, None), (3, 2), (8, 5)])
def test_shares_cover_a_batch_once(size, ranks, micro):
    covered = []
    total_weight = 0
    for rank in range(ranks):
        for rows, weight in BatchSplit(rank, ranks, micro).weighted_micro_batches(size):
            examples = range(size)[rows]
            assert len(examples) <= (micro or size)
            if weight:  # a rank that has no examples borrows one, at weight 0
                covered += examples
            total_weight += weight
    assert covered == list(range(size))
    assert total_weight == pytest.approx(1)


def test_two_ranks_train_as_one_and_hand_over_to_one(cli, train):
    """The epoch's last batch has one example, so a rank goes without."""
    extra = ["data.crop_pad=1", "trainer.micro_batch_size=1", "trainer.eval_every=5"]
    Path("armed").touch()
    # The signal reaches rank 1 alone. torchrun reports any status but 0 as 1.
    signal = hook("Signal", step=12, name="SIGUSR1", rank=1)
    said = torchrun(*tiny("data.limit=37", *extra, signal), status=1)
    (run,) = Path("outputs/torchrun").iterdir()
    assert (result(run)["status"], result(run)["step"]) == ("stopped", 13), said
    cli("resume", run)
    alone = train("alone", "data.limit=37", *extra)
    assert column(run, "lr") == column(alone, "lr")
    assert column(run, "loss") == pytest.approx(column(alone, "loss"), rel=1e-4)
    for name in ("val_loss", "val_accuracy"):
        assert column(run, name, "evals.csv") == pytest.approx(
            column(alone, name, "evals.csv"), rel=1e-4
        )


def test_a_parameter_that_is_unfrozen_is_summed_over_ranks(cli):
    overrides = [*own(), "task=regression", "model=custom", hook("Unfreeze")]
    overrides += ["model._target_=tests.user_code.Frozen", "trainer.device=cpu"]
    all_on_two_ranks([*overrides, "hydra.run.dir=two"])
    cli(*overrides, "hydra.run.dir=one")
    assert column("two", "loss") == pytest.approx(column("one", "loss"), rel=1e-4)


def test_ranks_may_not_share_one_gpu(cli, monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    assert "every rank would share cuda:1" in cli("trainer.device=cuda:1", status=2).err


def test_plateau_and_early_stop_are_decided_on_the_mean_over_ranks():
    command = [
        *TINY,
        "hydra.run.dir=run",
        "scheduler=plateau",
        "scheduler.patience=2",
        "optimizer.lr=0.1",
        "trainer.eval_every=2",
        "hooks=early_stop",
        "~task",
        "+task._target_=tests.user_code.Opposed",
        hook("Lockstep"),
    ]
    all_on_two_ranks(command)
    assert (
        column("run", "lr")
        == column("run", "highest_lr")
        == column("run", "lowest_lr")
        == [0.1] * 8 + [0.05] * 4
    )


def test_ranks_diverge_together():
    all_on_two_ranks([*TINY, "hydra.run.dir=run", "optimizer=sgd", "optimizer.lr=1e30"], status=1)
    assert result("run")["status"] == "diverged"


JOIN = """
import os, time
from harness.distributed.ranks import init_distributed

for late in "010":
    time.sleep(0.5 * (os.environ["RANK"] == late))
    with init_distributed("cpu") as world:
        print(world.gather(world.rank))
"""


def test_ranks_meet_again_in_a_store_that_holds_their_old_addresses():
    """torchrun keeps one store through its restarts. Either rank may be the first one back."""
    Path("join.py").write_text(JOIN)
    assert [output.count("[0, 1]") for output in run_module_on_two_ranks("join")] == [3, 3]


def test_two_agents_carry_on_after_a_rank_is_killed():
    kill = hook("Signal", step=14, name="SIGKILL", rank=1)
    overrides = tiny(*NOISY, "data.limit=40", "trainer.checkpoint_every=4", kill)
    all_on_two_ranks([*overrides, "hydra.run.dir=unbroken"])
    Path("armed").touch()
    launcher = [
        "--nnodes=2",
        "--nproc-per-node=1",
        "--max-restarts=3",
        "--local-addr=127.0.0.1",
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint=127.0.0.1:{free_port()}",
        "--rdzv-id=test",
    ]
    agents = [
        fork(*launcher, "-m", "harness", *overrides, module="tests.loopback") for _ in range(2)
    ]
    try:
        said = "".join(finish(agent) for agent in agents)
    finally:
        for agent in agents:
            agent.kill()
    assert "resuming at step 12" in said
    (run,) = Path("outputs/torchrun").iterdir()
    assert_same_run(run, "unbroken")
