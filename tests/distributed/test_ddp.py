"""The exchange of gradients through DDP: its results, its overlap and its blocking calls."""

from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import harness
from harness.distributed.world import exchange_in_buckets
from tests.commands import all_on_two_ranks, on_ranks, run_module_on_ranks
from tests.distributed import ddp_cases
from tests.support import NOISY, column, last, tiny
from tests.zoo.loops import by_hand
from tests.zoo.test_zoo import assert_like_plain_run, assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore")

TRAFFIC = "+hooks.traffic._target_=tests.distributed.test_ddp.Traffic"


class Traffic(harness.Hook):
    """Logs the calls that the update before had to wait for, and the messages of this one.

    `early` are the messages that had begun when a weight got its gradient: the first whose name
    holds `watched`.
    """

    def __init__(self, watched=""):
        self.watched = watched

    def on_fit_start(self, engine):
        self.spies = [
            patch.object(dist, name, wraps=getattr(dist, name))
            for name in ("all_reduce", "broadcast")
        ]
        self.calls = [spy.start() for spy in self.spies]
        weight = next(p for name, p in engine.model.named_parameters() if self.watched in name)
        weight.register_hook(lambda _: engine.record.update(early=self.messages()))

    def on_step_start(self, engine):
        calls = [call for function in self.calls for call in function.call_args_list]
        engine.record["blocking"] = sum(not call.kwargs.get("async_op") for call in calls)
        for function in self.calls:
            function.reset_mock()
        self.messages_before = dist.group.WORLD._get_sequence_number_for_group()

    def on_step_end(self, engine):
        engine.record["messages"] = self.messages()

    def on_fit_end(self, engine):
        for spy in self.spies:
            spy.stop()

    def messages(self):
        return dist.group.WORLD._get_sequence_number_for_group() - self.messages_before


def test_three_ranks_train_awkward_models_as_a_plain_loop_and_resume_to_the_bit():
    """An epoch's last batch has two examples, so a rank goes without."""
    outputs = run_module_on_ranks(3, "tests.distributed.ddp_cases")
    assert not any("find_unused_parameters" in output for output in outputs)
    said = {}
    for name in ddp_cases.CASES:
        assert_like_plain_run(f"{name}/straight", by_hand(name, cases=ddp_cases.CASES))
        first, *others = [torch.load(f"{name}-{rank}.pt") for rank in range(3)]
        torch.testing.assert_close(others, [first, first], rtol=0, atol=0, msg=name)
        if name in ddp_cases.ALSO_PAUSED:
            assert_same_bits(f"{name}/paused", f"{name}/straight")
        lines = Path(f"{name}-0.log").read_text().splitlines()
        if lines:
            (said[name],) = lines

    assert said.pop("sparse_gradients").endswith("since the embedding 0 has sparse gradients")
    assert said.pop("undeclared_sparse_gradients").endswith("since some of them are sparse")
    assert said.pop("a_collective_in_the_backward_pass").endswith("as under SyncBatchNorm")
    assert said.keys() == {
        "reentrant_from_the_fourth_update",
        "a_backward_pass_of_its_own",
        "a_function_that_writes_a_gradient",
        "a_function_that_writes_a_gradient_through_data",
        "a_function_that_adds_to_a_finished_gradient",
    }
    assert all("that pass is reentrant" in line for line in said.values())


def test_three_ranks_resume_to_the_bit_with_several_buckets():
    model = [*NOISY, "model.width=1024", "model.depth=3", "hooks=thaw", "hooks.thaw.at=2"]
    run = tiny(*model, "data.limit=40", "data.batch_size=10", "optimizer=sgd", "trainer.duration=6")
    outcomes = on_ranks(
        3,
        [*run, "hydra.run.dir=straight"],
        [*run, "trainer.stop_at=4", "hydra.run.dir=paused"],
        ["resume", "paused"],
    )
    assert [status for status, _ in outcomes] == [0, 0, 0], outcomes
    assert not any("DDP" in said for _, said in outcomes)
    assert column("paused", "loss") == column("straight", "loss")
    torch.testing.assert_close(last("paused")["model"], last("straight")["model"], rtol=0, atol=0)


def test_the_exchange_overlaps_the_last_backward_pass_and_an_update_blocks_once():
    run = tiny("model.width=1024", "model.depth=4", "optimizer=sgd", "trainer.duration=4", TRAFFIC)
    # A transformer's block declares this norm last and runs it first. Nothing may wait for it.
    Path("text").write_text("abcdefg " * 50)
    gpt = ["data=text", "data.path=text", "data.context=4", "data.batch_size=2", "model.width=512"]
    gpt += ["model.depth=1", "optimizer=sgd", "trainer.duration=4", "trainer.device=cpu"]
    all_on_two_ranks(
        [*run, "hydra.run.dir=whole"],
        [*run, "trainer.micro_batch_size=1", "hydra.run.dir=cut"],
        [*gpt, TRAFFIC, "+hooks.traffic.watched=norm1", "hydra.run.dir=gpt"],
    )
    for folder in ("whole", "cut", "gpt"):
        first, *later = column(folder, "early")
        assert first == 0 and min(later) >= 2
        assert column(folder, "blocking")[2:] == [1, 1]  # to agree on signals and timers
    assert column("cut", "messages") == column("whole", "messages")


def test_tensors_on_different_devices_share_no_bucket():
    tensors = [torch.ones(2), torch.ones(3, device="meta"), torch.ones(1)]
    sent = []
    exchange_in_buckets(tensors, lambda flat: sent.append((flat.device.type, len(flat.mul_(2)))))
    assert sent == [("cpu", 3), ("meta", 3)]
    assert tensors[0].tolist() == [2, 2]
