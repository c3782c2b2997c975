"""Weight averaging, Schedule-Free and Muon, compared with plain loops."""

import pytest
import torch
from torch import nn

import harness
from harness.data import Datasets
from harness.hooks import ScheduleFreeWeights, WeightAverage
from harness.optim import Muon
from harness.schedules import Constant, Linear
from harness.tasks import Regression
from tests.support import NOISY, checkpoints, last, plain

X = torch.randn(8, 3, generator=torch.Generator().manual_seed(0))
Y = X.sum(1, keepdim=True)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Linear(4, 1))


def fit(model, optimizer, schedule=None, **hooks):
    """Train for four full-batch updates, and return the model that the run evaluated."""
    pairs = torch.utils.data.TensorDataset(X, Y)
    trainer = harness.Trainer(duration=4, checkpoint_every=1, keep_checkpoints=4, device="cpu")
    data = Datasets(train=pairs, val=pairs, batch_size=8)
    harness.fit(
        model=model,
        optimizer=optimizer,
        schedule=schedule or Constant(),
        data=data,
        task=Regression(),
        trainer=trainer,
        folder="run",
        hooks=hooks,
    )
    return harness.load_model("run", into=network())


def train_in_plain_loop(model, *optimizers, rates=(0.1, 0.1, 0.1, 0.1)):
    for rate in rates:
        model.zero_grad()
        nn.functional.mse_loss(model(X), Y).backward()
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()


@pytest.mark.parametrize(("decay", "shares"), [(1, [1, 1, 1, 1]), (0.5, [1, 2, 4, 8])])
def test_the_average_weighs_each_update_and_refreshes_batch_norm(decay, shares):
    model = network()
    averaged = fit(model, torch.optim.SGD(model.parameters(), 0.1), average=WeightAverage(decay))
    weights = [torch.load(path)["model"]["0.weight"] for path in checkpoints("run")]
    expected = sum(share * w for share, w in zip(shares, weights, strict=True)) / sum(shares)
    torch.testing.assert_close(averaged[0].weight, expected)
    torch.testing.assert_close(averaged[1].running_mean, (X @ expected.T).mean(0))


def test_schedule_free_evaluates_its_authors_eval_weights():
    from schedulefree import AdamWScheduleFree

    model = network()
    reference = network()
    optimizer = AdamWScheduleFree(model.parameters(), 0.1)
    evaluated = fit(model, optimizer, switch=ScheduleFreeWeights())

    optimizer = AdamWScheduleFree(reference.parameters(), 0.1)
    optimizer.train()
    train_in_plain_loop(reference, optimizer)
    optimizer.eval()
    torch.testing.assert_close(
        list(evaluated.parameters()), list(reference.parameters()), atol=1e-4, rtol=1e-4
    )
    assert not torch.allclose(evaluated[0].weight, model[0].weight, atol=1e-3)


def test_muon_is_torchs_for_matrices_and_adamw_for_the_rest():
    model = network()
    reference = network()
    fit(model, Muon(model.named_parameters(), 0.1, adamw_match=["2.*"]), Linear())

    matrix, *rest = reference.parameters()
    muon = torch.optim.Muon([matrix], weight_decay=0.01, adjust_lr_fn="match_rms_adamw")
    train_in_plain_loop(reference, muon, torch.optim.AdamW(rest), rates=(0.1, 0.075, 0.05, 0.025))
    torch.testing.assert_close(
        list(model.parameters()), list(reference.parameters()), atol=2e-3, rtol=0
    )


@pytest.mark.parametrize("override", ["optimizer=schedule_free", "optimizer=muon", "hooks=average"])
def test_how_often_it_is_evaluated_never_changes_its_training(train, override):
    often = last(train("every1", *NOISY, override, "trainer.eval_every=1"))
    once = last(train("every20", *NOISY, override, "trainer.eval_every=20"))
    for key in ("model", "evaluated_model", "optimizer"):
        assert plain(often[key]) == plain(once[key])


def test_schedule_free_refuses_a_second_average(train):
    train("run", "optimizer=schedule_free", "hooks=average", status=2)
    assert "hooks.average: schedule_free evaluates" in train.said.err
