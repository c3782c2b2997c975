"""The harness against a plain loop, on each of the cases."""

import pytest
import torch

import harness
from harness.hooks import WeightAverage
from tests.commands import run_module_on_two_ranks
from tests.support import checkpoints, column, last, plain, result
from tests.zoo.cases import CASES, Ramp
from tests.zoo.loops import (
    ALSO_UNPAUSED,
    by_hand,
    by_hand_on_two_ranks,
    by_harness,
    micro_batch_size_on_two_ranks,
)

pytestmark = pytest.mark.filterwarnings("ignore")


def assert_as_by_hand(name, folder, micro=None):
    """Assert that a run's losses and weights are those of the plain loop, to rounding."""
    assert_like_plain_run(folder, by_hand(name, micro))


def assert_like_plain_run(folder, expected):
    tolerance = expected.case.tolerance
    close = {"rel": tolerance, "abs": tolerance}
    assert column(folder, "loss") == pytest.approx(expected.losses, **close), folder
    assert result(folder)["metrics"]["val_loss"] == pytest.approx(expected.validation_loss, **close)
    weights = last(folder)["model"]
    torch.testing.assert_close(weights, expected.weights, rtol=tolerance, atol=tolerance)


def assert_same_bits(a, b):
    assert column(a, "loss") == column(b, "loss"), a
    assert result(a)["metrics"] == result(b)["metrics"]
    for key in ("model", "optimizer", "task", "flags"):
        assert plain(last(a)[key]) == plain(last(b)[key])


@pytest.mark.parametrize("micro", [None, 1, 4])
@pytest.mark.parametrize("name", CASES)
def test_it_trains_as_a_plain_loop_whatever_the_cuts_evaluations_and_pauses(name, micro, caplog):
    if micro == 1 and name == "a_model_left_in_eval_mode":
        micro = 2  # batch norm needs two
    case = by_harness(name, "calm", micro_batch_size=micro)
    assert_as_by_hand(name, "calm", micro)
    # The cases validate on their training rows, of which a run rightly warns.
    records = [record for record in caplog.records if "also training rows" not in record.message]
    warned = any(record.name.startswith("harness") for record in records)
    assert warned == bool(micro and isinstance(case.task, Ramp))  # it counts by micro-batch
    by_harness(name, "busy", micro_batch_size=micro, eval_every=1, stop_at=5)
    by_harness(name, "busy", micro_batch_size=micro, eval_every=1)
    assert_same_bits("busy", "calm")


@pytest.mark.parametrize("name", CASES)
def test_it_is_averaged_saved_and_loaded(name):
    saves = {"checkpoint_every": 1, "keep_checkpoints": 9}
    by_harness(name, "run", {"mean": WeightAverage(1, refresh_batches=1)}, **saves)
    history = [torch.load(path)["model"] for path in checkpoints("run")]
    case = CASES[name]()
    for key in dict(case.model.named_parameters()):
        mean = torch.stack([weights[key].double() for weights in history]).mean(0)
        averaged = last("run")["evaluated_model"][key]
        torch.testing.assert_close(
            averaged, mean.to(averaged.dtype), rtol=1e-2 if "half" in name else 1e-5, atol=1e-5
        )
    if not case.extra:
        model = harness.load_model("run", into=case.model.eval())
        loss = case.loss(model, torch.utils.data.default_collate(case.data), None).item()
        assert loss == pytest.approx(result("run")["metrics"]["val_loss"], rel=case.tolerance)


def test_two_ranks_train_as_a_plain_loop():
    run_module_on_two_ranks("tests.zoo.loops")
    for name in CASES:
        assert_like_plain_run(f"{name}/whole", by_hand_on_two_ranks(name))
        micro_batch_size = micro_batch_size_on_two_ranks(name)
        assert_like_plain_run(f"{name}/paused", by_hand_on_two_ranks(name, micro_batch_size))
    for name in ALSO_UNPAUSED:
        assert_same_bits(f"{name}/paused", f"{name}/cut")
    assert_same_bits("by_rank/paused", "by_rank/straight")
