"""The checks before training, and evaluations, copy nothing that they needn't."""

import numpy as np
import pytest
import torch
from torch import nn

import harness
from harness.checks.train_state import inspect_train_state
from harness.checks.trial import trial
from harness.data import Datasets
from harness.schedules import Constant
from harness.system.copy_on_write import (
    is_unwritten,
    lazy_copies,
    preserve_weights,
    watch_for_writes,
)
from harness.tasks import Classification
from tests.copies import address, counting_reads

MATRIX = (37, 5)
COPYING = {"clone", "_to_copy", "copy_"}
ROWS = torch.utils.data.TensorDataset(torch.arange(120.0).sin().view(24, 5), torch.arange(24) % 3)


def fit(model, task, duration=1, **trainer):
    harness.fit(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.1),
        schedule=Constant(),
        data=Datasets(train=ROWS, val=ROWS, batch_size=8),
        task=task,
        trainer=harness.Trainer(duration=duration, device="cpu", **trainer),
        folder="run",
        hooks={"tensorboard": None},
    )


class KeepsItsNormInEvalMode(nn.Sequential):
    """A `train()` of its own could rewrite any weight."""

    def train(self, mode=True):
        super().train(mode)
        self[1].eval()
        return self


@pytest.mark.parametrize("kind", [nn.Sequential, KeepsItsNormInEvalMode])
def test_a_model_that_rewrites_no_weight_is_never_copied(kind):
    model = kind(nn.Linear(5, 37), nn.BatchNorm1d(37), nn.Linear(37, 3))
    task = Classification()
    task.__dict__["teacher"] = nn.Linear(5, 37).requires_grad_(False)
    weights = [model[0].weight, task.teacher.weight]
    addresses = [address(weight) for weight in weights]
    with counting_reads(MATRIX) as operations:
        fit(model, task, duration=2, stop_at=1)
    assert "_lazy_clone" in operations
    assert not {*COPYING, "equal"} & set(operations)
    assert [address(weight) for weight in weights] == addresses
    assert not any(is_unwritten(weight) for weight in weights)  # the user's model is as it came


def write_through_numpy(weight):
    weight.detach().numpy()[:] = 7


WRITES = {
    "in place": lambda weight: weight.mul_(2),
    "data": lambda weight: weight.data[1:].zero_(),
    "replaced": lambda weight: setattr(weight, "data", weight.data + 1),
    "numpy": write_through_numpy,
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("memory", ["torch's", "numpy's", "shared"])
def test_a_trial_undoes_any_write_to_a_weight(write, memory):
    model = nn.Linear(5, 37)
    if memory == "numpy's":
        model.weight.data = torch.from_numpy(np.ones(MATRIX, np.float32))
    elif memory == "shared":
        model.share_memory()
    expected = model.weight.tolist()
    with trial(inspect_train_state(model, Classification(), torch.device("cpu"))):
        WRITES[write](model.weight)
        assert model.weight.tolist() != expected
    assert model.weight.tolist() == expected


def test_a_trial_does_not_make_a_changed_weight_pass_for_unwritten():
    changed = torch.ones(3)
    unchanged = torch.ones(3)
    watch_for_writes(changed)
    watch_for_writes(unchanged)
    changed.data.add_(1)
    with preserve_weights([changed, unchanged]):
        pass
    assert not is_unwritten(changed)
    assert is_unwritten(unchanged)


def test_a_weight_that_an_array_can_write_to_never_passes_for_unwritten():
    weight = torch.ones(3)
    array = weight.numpy()
    watch_for_writes(weight)
    array += 1
    assert not is_unwritten(weight)
    assert weight.tolist() == [2, 2, 2]


def test_a_mark_vouches_for_no_tensor_on_a_gpu(monkeypatch):
    """CUDA's fused and foreach kernels write to a tensor and leave its mark on."""
    weight = torch.ones(3)
    watch_for_writes(weight)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    assert not is_unwritten(weight)
    with lazy_copies([weight]) as copies:
        assert not copies


class WithATable(Classification):
    def __init__(self, table, writes=False):
        super().__init__()
        self.__dict__.update(table=table, writes=writes)

    def loss(self, model, batch):
        if self.writes:
            self.table.data.add_(1)
        return super().loss(model, batch) + self.table[0, 0]

    def metrics(self, model, batch):
        return {"loss": self.loss(model, batch)}


TABLES = {
    "torch's": lambda: torch.zeros(MATRIX),
    "numpy's": lambda: torch.from_numpy(np.zeros(MATRIX)),
}


@pytest.mark.parametrize("memory", TABLES)
def test_a_tasks_tensor_is_not_copied_for_each_validation_batch(memory):
    task = WithATable(TABLES[memory]())
    state = inspect_train_state(nn.Linear(5, 3), task, torch.device("cpu"))
    before = address(task.table)
    with counting_reads(MATRIX) as operations, state.task_state.undo_loss_effects():
        for _ in range(5):
            task.metrics(state.model, ROWS[:4])
    assert not COPYING & set(operations)
    assert address(task.table) == before


@pytest.mark.parametrize("memory", TABLES)
def test_what_the_loss_writes_to_a_tasks_tensor_is_undone_after_each_batch(memory):
    task = WithATable(TABLES[memory](), writes=True)
    state = inspect_train_state(nn.Linear(5, 3), task, torch.device("cpu"))
    task.table.add_(10)  # as training would
    with state.task_state.undo_loss_effects():
        losses = {task.loss(state.model, ROWS[:4]).item() for _ in range(3)}
    assert len(losses) == 1
    assert task.table.unique().tolist() == [10]


def test_no_probe_takes_more_than_two_micro_batches():
    model = nn.Linear(5, 3)
    sizes = set()
    model.register_forward_pre_hook(lambda module, inputs: sizes.add(len(inputs[0])))
    fit(model, Classification(), micro_batch_size=1)
    assert sizes == {1, 2}


def test_no_probe_keeps_gradients_for_more_than_a_micro_batch():
    sizes = set()

    class Penalised(Classification):
        def loss(self, model, batch):
            inputs = batch[0].clone().requires_grad_()
            (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
            sizes.add(len(inputs))
            return super().loss(model, batch) + slope.square().mean()

        def metrics(self, model, batch):
            return {"loss": super().loss(model, batch), "accuracy": torch.zeros(())}

    fit(nn.Linear(5, 3), Penalised(count="examples"), micro_batch_size=1)
    assert sizes == {1}
