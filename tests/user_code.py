"""What a user might plug in through `_target_`: hooks, tasks, schedules, datasets and models.

Stored configs hold these names, so they stay as they are.
"""

import math
import os
import random
import signal
import time
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from torch import nn

import harness.tasks
from harness import Hook, Task
from harness.schedules import Curve, Schedule

# Hooks that observe


class Spy(Hook):
    """Logs what each group held for the update. It leaves `optimizer.step` as users have it."""

    def on_step_end(self, engine):
        for group in engine.optimizer.param_groups:
            name = group["name"]
            momentum = group["betas"][0] if "betas" in group else group["momentum"]
            engine.record[f"{name}_lr"] = float(group["lr"])
            engine.record[f"{name}_decay"] = float(group["weight_decay"])
            engine.record[f"{name}_momentum"] = float(momentum)


class Moved(Hook):
    """Logs the rate that explains how far AdamW moved the head's bias."""

    def on_step_start(self, engine):
        self.before = engine.model.head.bias.detach().double()

    def on_step_end(self, engine):
        bias = engine.model.head.bias
        (group,) = engine.optimizer.param_groups
        state = engine.optimizer.state[bias]
        beta1, beta2 = group["betas"]
        mean = state["exp_avg"].double() / (1 - beta1**engine.step)
        square = state["exp_avg_sq"].double() / (1 - beta2**engine.step)
        direction = mean / (square.sqrt() + group["eps"]) + group["weight_decay"] * self.before
        change = self.before - bias.detach()
        engine.record["moved"] = change @ direction / (direction @ direction)


class Sizes(Hook):
    """Logs the fewest and the most examples in an update's forward passes."""

    def on_fit_start(self, engine):
        self.seen = []
        engine.model.register_forward_pre_hook(lambda _, inputs: self.seen.append(len(inputs[0])))

    def on_step_start(self, engine):
        self.seen.clear()

    def on_step_end(self, engine):
        engine.record.update(fewest=min(self.seen), most=max(self.seen))


class Events(Hook):
    """Lists the events of the latest run in `Events.seen`, and draws random numbers."""

    seen: ClassVar[list] = []

    def on_fit_start(self, engine):
        self.seen[:] = ["fit"]

    def on_epoch_start(self, engine):
        self.seen.append("epoch")

    def on_step_start(self, engine):
        self.seen.append(engine.step)

    def on_epoch_end(self, engine):
        self.seen.append("/epoch")

    def on_eval_end(self, engine, metrics):
        self.seen.append("eval")
        # Training must not notice these draws.
        torch.rand(3)
        random.random()
        np.random.rand()

    def on_fit_end(self, engine):
        self.seen.append("/fit")


class Lockstep(Hook):
    """Logs the highest and the lowest rate among the ranks."""

    def on_step_end(self, engine):
        rates = engine.world.gather(engine.optimizer.param_groups[0]["lr"])
        engine.record.update(highest_lr=max(rates), lowest_lr=min(rates))


class Record(Hook):
    """Records a tensor that changes in place, or else `value`."""

    def __init__(self, value=None):
        self.count = torch.zeros(())
        self.value = value

    def on_step_start(self, engine):
        engine.record["before"] = self.value or self.count

    def on_step_end(self, engine):
        engine.record["after"] = self.count.add_(1)


class Rising(Hook):
    """Adds the metric `rise`, which is the step."""

    def on_eval_end(self, engine, metrics):
        metrics["rise"] = torch.tensor(engine.step)


class Reporter(Hook):
    """Writes what it is told to the run's file `heard`, and tries to wipe the metrics."""

    reports_only = True

    def __init__(self, fails=False):
        self.fails = fails

    def on_fit_start(self, engine):
        self._note(engine, engine.config["model"]["width"])

    def on_step_end(self, engine):
        assert not self.fails

    def on_eval_end(self, engine, metrics):
        metrics.clear()

    def on_save(self, engine, path):
        self._note(engine, path.name)

    def on_result(self, engine, result):
        self._note(engine, result.status)

    def _note(self, engine, line):
        with (engine.folder / "heard").open("a") as file:
            print(line, file=file)


# Hooks that disturb a run


class Meddle(Hook):
    """Runs the Python in `file` during update `step`, with `folder` as the run's."""

    def __init__(self, step, file):
        self.step = step
        self.file = file

    def on_step_start(self, engine):
        if engine.step == self.step and Path(self.file).exists():
            exec(Path(self.file).read_text(), {"folder": engine.folder})


class Signal(Hook):
    """Signals its own process during update `step`, if the file `armed` exists.

    It removes that file, so that a resumed run passes, unless `rearm` is set.
    """

    shareable = True

    def __init__(self, step, name, times=1, rank=0, rearm=False):
        self.step = step
        self.number = getattr(signal, name)
        self.times = times
        self.rank = rank
        self.rearm = rearm

    def on_step_start(self, engine):
        is_due = engine.step == self.step and engine.world.rank == self.rank
        if is_due and Path("armed").exists():
            if not self.rearm:
                Path("armed").unlink()
            for _ in range(self.times):
                signal.raise_signal(self.number)


class Hold(Hook):
    """Waits at update `step` for as long as the file `hold` exists, or until a signal.

    It makes the file `held-PID` when it begins to wait.
    """

    shareable = True

    def __init__(self, step):
        self.step = step

    def on_step_start(self, engine):
        if engine.step == self.step and Path("hold").exists():
            Path(f"held-{os.getpid()}").touch()
            while Path("hold").exists() and not engine.stop.number:
                time.sleep(0.02)


class Fail(Hook):
    """Raises after the third update of a run that has one of these seeds."""

    def __init__(self, seeds):
        self.seeds = seeds

    def on_step_end(self, engine):
        if engine.seed in self.seeds and engine.step == 3:
            raise RuntimeError(f"seed {engine.seed} is unlucky")


class Unsaveable(Hook):
    """Has state that `torch.load` would refuse."""

    def state_dict(self):
        return {"value": np.ones(2)}


class Misnamed(Hook):
    """Listens to an event of Lightning's, which the harness lacks."""

    def on_train_batch_end(self, engine): ...


# Hooks that freeze and thaw


class Unfreeze(Hook):
    """Adds the bias of `Frozen` to the optimizer after update 3. It records odd kinds of number."""

    def on_step_end(self, engine):
        engine.record.update(late=engine.step > 3, size=torch.ones(1), half=np.float32(0.5))
        if engine.step == 3:
            bias = engine.model.bias.requires_grad_()
            engine.optimizer.add_param_group({"params": [bias], "lr": 0.01})


class Thaw(Hook):
    """Lets the head's bias, which is in the optimizer all along, have gradients from update 5."""

    def on_step_start(self, engine):
        engine.model.head.bias.requires_grad_(engine.step >= 5)

    def on_fit_start(self, engine):
        self.on_step_start(engine)


class Flip(Hook):
    """Thaws a parameter once, and leaves it to the engine to remember."""

    def __init__(self, step, thaw):
        self.step = step
        self.thaw = thaw

    def on_step_start(self, engine):
        if engine.step == self.step:
            engine.model.get_parameter(self.thaw).requires_grad_()


class FreezeAtFirst(Hook):
    """Freezes the head's bias at every start, even a resume's, and thaws it at step `until`."""

    def __init__(self, until):
        self.until = until

    def on_fit_start(self, engine):
        engine.model.head.bias.requires_grad_(False)

    def on_step_end(self, engine):
        if engine.step == self.until:
            engine.model.head.bias.requires_grad_()


# Tasks


class Flat(Task):
    """Trains as usual, and reports a validation loss that never moves."""

    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    def metrics(self, model, batch):
        return {"loss": torch.tensor(1.0)}


class Opposed(Flat):
    """Shows two ranks opposite trends, whose mean is flat."""

    updates = 0

    def loss(self, model, batch):
        self.updates += 1
        return super().loss(model, batch)

    def metrics(self, model, batch):
        sign = (-1) ** int(os.environ["RANK"])
        return {"loss": torch.tensor(1 + sign * self.updates / 64)}


class Tempered(Task):
    """Has a parameter and a module of its own, and a loss with a named part."""

    def __init__(self):
        self.heat = nn.Parameter(torch.zeros(()))
        self.teacher = nn.Linear(1, 1, bias=False).eval()

    def loss(self, model, batch):
        plain = nn.functional.cross_entropy(model(batch[0]) * self.heat.exp(), batch[1])
        return {"loss": 2 * plain + 0.01 * self.teacher(torch.ones(1)), "plain": plain}


class Scored(Flat):
    """Reports torchmetrics' F1 score, as one number and for each class."""

    def __init__(self):
        from torchmetrics.classification import MulticlassF1Score

        self.scores = {"f1": MulticlassF1Score(10), "each": MulticlassF1Score(10, average=None)}

    def metrics(self, model, batch):
        for score in self.scores.values():
            score.update(model(batch[0]), batch[1])
        return {"loss": self.loss(model, batch), **self.scores}


class Poisoned(harness.tasks.Classification):
    """Multiplies its loss by `times` at some updates, on one rank or on all."""

    def __init__(self, at=(8,), times="nan", rank=None):
        super().__init__()
        self.at = list(at)
        self.times = float(times)
        self.rank = rank

    def loss(self, model, batch):
        on_this_rank = self.rank is None or os.environ.get("RANK") == str(self.rank)
        if not (model.training and on_this_rank and self.engine_step in self.at):
            return super().loss(model, batch)
        if math.isnan(self.times):  # through the inputs, so that it reaches batch norm
            return super().loss(model, (batch[0] * self.times, batch[1]))
        return super().loss(model, batch) * self.times


class Noting(Task):
    """Appends the number of each `Numbered` training example to a file, with its update."""

    def __init__(self, file="seen"):
        self.file = file

    def loss(self, model, batch):
        def note(gradient):
            with Path(self.file).open("a") as file:
                file.writelines(f"{self.engine_step} {int(x)}\n" for x in batch[0][:, 0])

        loss = (model(batch[0] / 100) - batch[1]).square().mean()
        if loss.requires_grad:  # only a real update has a backward pass
            loss.register_hook(note)
        return loss


# Schedules and optimizers


@dataclass(frozen=True, kw_only=True)
class Harmonic(Schedule):
    """Gives update k the peak divided by k + 1."""

    def define(self, frame):
        return Curve(lambda k: frame.peak / (k + 1))


@dataclass(frozen=True, kw_only=True)
class Sinking(Schedule):
    """Reaches zero at update 20, and is negative after it."""

    def define(self, frame):
        return Curve(lambda k: frame.peak * (1 - k / 20))


class Halving(torch.optim.lr_scheduler.LRScheduler):
    """Computes each rate from the one before, which it halves."""

    def get_lr(self):
        divisor = 2 if self.last_epoch else 1
        return [group["lr"] / divisor for group in self.optimizer.param_groups]


class CompiledSGD(torch.optim.Optimizer):
    """Passes its rate to a compiled function."""

    def __init__(self, params, lr, fused=True):
        super().__init__(params, {"lr": lr, "fused": fused})
        self.change = torch.compile(lambda gradient, rate: gradient * rate, mode=None)

    def step(self):
        (group,) = self.param_groups
        parameters = group["params"]
        gradient = torch.cat([parameter.grad.flatten() for parameter in parameters])
        sizes = [parameter.numel() for parameter in parameters]
        changes = self.change(gradient, group["lr"]).split(sizes)
        for parameter, change in zip(parameters, changes, strict=True):
            parameter.data -= change.view_as(parameter)


# Datasets


def noise():
    """Return a small number that is drawn from all three global generators."""
    return 0.01 * (random.random() + np.random.rand() + torch.rand(()).item())


class Line(torch.utils.data.Dataset):
    """Holds y = sum(x), and adds noise to x whenever an example is read."""

    def __init__(self, size, slope=1.0, as_dict=False):
        self.x = torch.randn(size, 3)
        self.slope = slope
        self.as_dict = as_dict

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        x = self.x[index] + noise()
        y = self.slope * self.x[index].sum()
        return {"x": x, "labels": y} if self.as_dict else (x, y)


class Unreadable(Line):
    """Fails on one example, but only in a loader's worker."""

    def __getitem__(self, index):
        if torch.utils.data.get_worker_info() and index == 5:
            raise OSError("row 5 is gone")
        return super().__getitem__(index)


class Stream(torch.utils.data.IterableDataset):
    """Yields 22 noisy examples, and can't say where it is."""

    def __iter__(self):
        for i in range(22):
            x = torch.tensor([i / 22, noise(), 1.0])
            yield x, x.sum()


class SeekingStream(torch.utils.data.IterableDataset):
    """Yields 22 noisy examples, and saves its position. `produced` counts those of all streams."""

    produced = 0

    def __init__(self):
        self.position = 0

    def __iter__(self):
        while self.position < 22:
            SeekingStream.produced += 1
            self.position += 1
            x = torch.tensor([self.position / 22, noise(), 1.0])
            yield x, x.sum()
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Numbered(torch.utils.data.Dataset):
    """Gives each example its own number as input, counting from `first`."""

    def __init__(self, size=23, first=0):
        self.size = size
        self.first = first

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.tensor([float(self.first + index)]), torch.tensor([1.0])


class NumberedStream(torch.utils.data.IterableDataset):
    """Yields 1,000 `Numbered` examples in order."""

    def __init__(self, first=0):
        self.first = first

    def __iter__(self):
        return (Numbered()[self.first + i] for i in range(1000))


def doubled(examples):
    """Collate examples into a dict, with noise on the inputs and the targets doubled."""
    x, y = torch.utils.data.default_collate(examples)
    return {"x": x + noise(), "labels": 2 * y}


# Models


class SelfScoring(nn.Linear):
    """Returns its own loss."""

    def forward(self, x, labels):
        return {"loss": (super().forward(x)[:, 0] - labels).square().mean()}


class Frozen(nn.Linear):
    """Starts with its bias frozen."""

    def __init__(self):
        super().__init__(3, 1)
        self.bias.requires_grad_(False)


def broken():
    """Fail, as a `_target_` with a bug would."""
    raise KeyError("the real cause")
