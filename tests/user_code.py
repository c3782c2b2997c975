"""What a user might plug in through `_target_`."""

import math
import os
import random
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

import harness.tasks
from harness import Hook, Task
from harness.schedules import Curve, Schedule


class Spy(Hook):
    """Logs what each group held for the update. It leaves `optimizer.step` as users have it."""

    def on_step_end(self, engine):
        for group in engine.optimizer.param_groups:
            seen = {"lr": group["lr"], "decay": group["weight_decay"]}
            seen["momentum"] = group["betas"][0] if "betas" in group else group["momentum"]
            engine.record.update({f"{group['name']}_{k}": float(v) for k, v in seen.items()})


class Moved(Hook):
    """Logs the rate that explains how far AdamW moved the head's bias."""

    def on_step_start(self, engine):
        self.before = engine.model.head.bias.detach().double()

    def on_step_end(self, engine):
        bias = engine.model.head.bias
        (group,), state = engine.optimizer.param_groups, engine.optimizer.state[bias]
        mean, square = (
            state[name].double() / (1 - beta**engine.step)
            for name, beta in zip(("exp_avg", "exp_avg_sq"), group["betas"], strict=True)
        )
        way = mean / (square.sqrt() + group["eps"]) + group["weight_decay"] * self.before
        engine.record["moved"] = (self.before - bias.detach()) @ way / (way @ way)


class CompiledSGD(torch.optim.Optimizer):
    """Its rate goes into a compiled function."""

    def __init__(self, params, lr, fused=True):
        super().__init__(params, {"lr": lr, "fused": fused})
        self.change = torch.compile(lambda gradient, rate: gradient * rate, mode=None)

    def step(self):
        (group,) = self.param_groups
        change = self.change(torch.cat([p.grad.flatten() for p in group["params"]]), group["lr"])
        sizes = [p.numel() for p in group["params"]]
        for p, own in zip(group["params"], change.split(sizes), strict=True):
            p.data -= own.view_as(p)


class Sizes(Hook):
    """Logs the fewest and the most examples in an update's forward passes."""

    def on_fit_start(self, engine):
        self.seen = []
        engine.model.register_forward_pre_hook(lambda _, x: self.seen.append(len(x[0])))

    def on_step_start(self, engine):
        self.seen.clear()

    def on_step_end(self, engine):
        engine.record.update(fewest=min(self.seen), most=max(self.seen))


class Meddle(Hook):
    """Runs a line of Python during update `step`, with `folder` as the run's."""

    def __init__(self, step, file):
        self.step, self.file = step, file

    def on_step_start(self, engine):
        if engine.step == self.step and Path(self.file).exists():
            exec(Path(self.file).read_text(), {"folder": engine.folder})


class Signal(Hook):
    """Signals its own process during update `step`, once, if the file `armed` exists."""

    shareable = True

    def __init__(self, step, name, times=1, rank=0, rearm=False):
        self.step, self.number, self.times = step, getattr(signal, name), times
        self.rank, self.rearm = rank, rearm

    def on_step_start(self, engine):
        if (engine.step, engine.world.rank) == (self.step, self.rank) and Path("armed").exists():
            if not self.rearm:
                Path("armed").unlink()
            for _ in range(self.times):
                signal.raise_signal(self.number)


class Hold(Hook):
    """Waits at update `step` for as long as the file `hold` exists, or until a signal."""

    shareable = True

    def __init__(self, step):
        self.step = step

    def on_step_start(self, engine):
        if engine.step == self.step and Path("hold").exists():
            Path(f"held-{os.getpid()}").touch()
            while Path("hold").exists() and not engine.stop.number:
                time.sleep(0.02)


class Fail(Hook):
    def __init__(self, seeds):
        self.seeds = seeds

    def on_step_end(self, engine):
        if engine.seed in self.seeds and engine.step == 3:
            raise RuntimeError(f"seed {engine.seed} is unlucky")


class Events(Hook):
    seen = []  # noqa: RUF012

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
        torch.rand(3), random.random(), np.random.rand()

    def on_fit_end(self, engine):
        self.seen.append("/fit")


class Unsaveable(Hook):
    def state_dict(self):
        return {"value": np.float64(1)}


class Flat(Task):
    """Trains as usual, and reports a validation loss that never moves."""

    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    def metrics(self, model, batch):
        return {"loss": torch.tensor(1.0)}


class Opposed(Flat):
    """Two ranks see opposite trends, whose mean is flat."""

    updates = 0

    def loss(self, model, batch):
        self.updates += 1
        return super().loss(model, batch)

    def metrics(self, model, batch):
        return {"loss": torch.tensor(1 + (-1) ** int(os.environ["RANK"]) * self.updates / 64)}


@dataclass(frozen=True, kw_only=True)
class Harmonic(Schedule):
    def define(self, frame):
        return Curve(lambda k: frame.peak / (k + 1))


class Halving(torch.optim.lr_scheduler.LRScheduler):
    def get_lr(self):
        return [g["lr"] / (2 if self.last_epoch else 1) for g in self.optimizer.param_groups]


def noise():
    return 0.01 * (random.random() + np.random.rand() + torch.rand(()).item())


class Line(torch.utils.data.Dataset):
    """y = sum(x), with a transform that draws from all three global generators."""

    def __init__(self, size, slope=1.0, as_dict=False):
        self.x, self.slope, self.as_dict = torch.randn(size, 3), slope, as_dict

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        x, y = self.x[index] + noise(), self.slope * self.x[index].sum()
        return {"x": x, "labels": y} if self.as_dict else (x, y)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        for i in range(22):
            x = torch.tensor([i / 22, noise(), 1.0])
            yield x, x.sum()


class SeekingStream(torch.utils.data.IterableDataset):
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


def doubled(examples):
    x, y = torch.utils.data.default_collate(examples)
    return {"x": x + noise(), "labels": 2 * y}


class SelfScoring(nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(x)[:, 0] - labels).square().mean()}


def broken():
    raise KeyError("the real cause")


class Lockstep(Hook):
    def on_step_end(self, engine):
        rates = engine.world.gather(engine.optimizer.param_groups[0]["lr"])
        engine.record.update(highest_lr=max(rates), lowest_lr=min(rates))


class Unfreeze(Hook):
    def on_step_end(self, engine):
        engine.record.update(late=engine.step > 3, size=torch.ones(1), half=np.float32(0.5))
        if engine.step == 3:
            engine.optimizer.add_param_group(
                {"params": [engine.model.bias.requires_grad_()], "lr": 0.01}
            )


class Frozen(nn.Linear):
    def __init__(self):
        super().__init__(3, 1)
        self.bias.requires_grad_(False)


class Unreadable(Line):
    def __getitem__(self, index):
        if torch.utils.data.get_worker_info() and index == 5:
            raise OSError("row 5 is gone")
        return super().__getitem__(index)


@dataclass(frozen=True, kw_only=True)
class Sinking(Schedule):
    def define(self, frame):
        return Curve(lambda k: frame.peak * (1 - k / 20))


class Misnamed(Hook):
    def on_train_batch_end(self, engine): ...


class Record(Hook):
    """Records a tensor that changes in place, or else `value`."""

    def __init__(self, value=None):
        self.count, self.value = torch.zeros(()), value

    def on_step_start(self, engine):
        engine.record["before"] = self.value or self.count

    def on_step_end(self, engine):
        engine.record["after"] = self.count.add_(1)


class Thaw(Hook):
    """The head's bias is in the optimizer all along, and gets gradients from update 5."""

    def on_step_start(self, engine):
        engine.model.head.bias.requires_grad_(engine.step >= 5)

    def on_fit_start(self, engine):
        self.on_step_start(engine)


class Flip(Hook):
    """Thaws a parameter once, and leaves it to the engine to remember."""

    def __init__(self, step, thaw):
        self.step, self.thaw = step, thaw

    def on_step_start(self, engine):
        if engine.step == self.step:
            engine.model.get_parameter(self.thaw).requires_grad_()


class FreezeAtFirst(Hook):
    def __init__(self, until):
        self.until = until

    def on_fit_start(self, engine):
        engine.model.head.bias.requires_grad_(False)

    def on_step_end(self, engine):
        if engine.step == self.until:
            engine.model.head.bias.requires_grad_()


class Tempered(Task):
    def __init__(self):
        self.heat, self.teacher = nn.Parameter(torch.zeros(())), nn.Linear(1, 1, bias=False).eval()

    def loss(self, model, batch):
        plain = nn.functional.cross_entropy(model(batch[0]) * self.heat.exp(), batch[1])
        return {"loss": 2 * plain + 0.01 * self.teacher(torch.ones(1)), "plain": plain}


class Scored(Flat):
    def __init__(self):
        from torchmetrics.classification import MulticlassF1Score

        self.scores = {"f1": MulticlassF1Score(10), "each": MulticlassF1Score(10, average=None)}

    def metrics(self, model, batch):
        for score in self.scores.values():
            score.update(model(batch[0]), batch[1])
        return {"loss": self.loss(model, batch), **self.scores}


class Rising(Hook):
    def on_eval_end(self, engine, metrics):
        metrics["rise"] = torch.tensor(engine.step)


class Reporter(Hook):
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

    def _note(self, engine, what):
        with (engine.folder / "heard").open("a") as file:
            print(what, file=file)


class Poisoned(harness.tasks.Classification):
    """Its loss is multiplied by `times` at some updates, on one rank or on all."""

    def __init__(self, at=(8,), times="nan", rank=None):
        super().__init__()
        vars(self).update(at=list(at), times=float(times), rank=rank)

    def loss(self, model, batch):
        is_mine = self.rank is None or os.environ.get("RANK") == str(self.rank)
        if not (model.training and is_mine and self.engine_step in self.at):
            return super().loss(model, batch)
        if math.isnan(self.times):  # through the inputs, so that it reaches batch norm
            return super().loss(model, (batch[0] * self.times, batch[1]))
        return super().loss(model, batch) * self.times


class Numbered(torch.utils.data.Dataset):
    def __init__(self, size=23, first=0):
        self.size, self.first = size, first

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.tensor([float(self.first + index)]), torch.tensor([1.0])


class NumberedStream(torch.utils.data.IterableDataset):
    def __init__(self, first=0):
        self.first = first

    def __iter__(self):
        return (Numbered()[self.first + i] for i in range(1000))


class Noting(harness.Task):
    """Appends each training example's number to a file, with its update."""

    def __init__(self, file="seen"):
        self.file = file

    def loss(self, model, batch):
        if torch.is_grad_enabled():
            with Path(self.file).open("a") as file:
                file.writelines(f"{self.engine_step} {int(x)}\n" for x in batch[0][:, 0])
        return (model(batch[0] / 100) - batch[1]).square().mean()
