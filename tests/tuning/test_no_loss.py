"""`tune` on a run that has evaluations, and yet no `val_loss`."""

import pytest
import torch
from torch.utils.data import TensorDataset

import harness
from harness.data import Datasets
from harness.errors import InputError
from harness.tasks import Regression


class ReportsNoLoss(Regression):
    def metrics(self, model, batch):
        return {"error": self.loss(model, batch)}


def examples(first):
    inputs = torch.arange(first, first + 4.0)[:, None]
    return TensorDataset(inputs, 2 * inputs)


def tune(monitor, task, **sets):
    def arguments():
        model = torch.nn.Linear(1, 1)
        return {
            "model": model,
            "optimizer": torch.optim.SGD(model.parameters(), lr=0.01),
            "data": Datasets(train=examples(0), **sets),
            "task": task,
            "trainer": harness.Trainer(duration=2, monitor=monitor, device="cpu"),
        }

    return harness.tune(arguments, folder="tuned", budget=0.5)


@pytest.mark.parametrize(
    ("monitor", "task", "sets"),
    [
        ("val_news_loss", Regression(), {"extra_val": {"news": examples(4)}}),
        ("val_error", ReportsNoLoss(), {"val": examples(4)}),
    ],
)
def test_it_is_refused_and_not_taken_to_have_diverged(monitor, task, sets):
    with pytest.raises(InputError, match=f"val_loss.*{monitor}"):
        tune(monitor, task, **sets)
    mended = tune("val_loss", Regression(), val=examples(4))
    assert mended.final.status == "finished"
