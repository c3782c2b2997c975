"""Training that needs a sampler, a second optimizer or no validation set, each with a plain loop.

Noise is a function of the update and the example, so that it does not depend on how a batch is cut.
Run as a module, this trains every case on the ranks that it is started on.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss, softplus
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, RandomSampler, TensorDataset, WeightedRandomSampler

import harness
from harness.data import Loaders
from harness.hooks import WeightAverage
from harness.schedules import Constant, Eden, Exponential
from harness.tasks import Classification, NextToken

EPOCHS = 3
SIZE = 22
CLIP = 0.5


@dataclass
class Case:
    """The arguments of `fit`, and a loop that trains the same objects without the harness."""

    arguments: dict
    plain_loop: Callable[[], None]
    trainer: dict = field(default_factory=dict)

    def fit_arguments(self, **trainer):
        settings = {"duration": f"{EPOCHS}ep", "device": "cpu", **self.trainer, **trainer}
        hooks = {"progress": None, "tensorboard": None, **self.arguments.get("hooks", {})}
        return {**self.arguments, "trainer": harness.Trainer(**settings), "hooks": hooks}

    def weights(self):
        """Return all parameters of the model and of the task's modules, as one vector."""
        held = [m for m in vars(self.arguments["task"]).values() if isinstance(m, nn.Module)]
        modules = nn.ModuleList([self.arguments["model"], *held])
        return nn.utils.parameters_to_vector(modules.parameters()).detach()


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def noise(step, rows, width):
    return torch.randn(SIZE, width, generator=seeded(step))[rows]


def points(seed=0):
    return TensorDataset(torch.randn(SIZE, 3, generator=seeded(seed)), torch.arange(SIZE))


def shuffled(dataset, **options):
    return DataLoader(dataset, 6, sampler=RandomSampler(dataset, generator=seeded(1)), **options)


def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 5), nn.Tanh(), nn.Linear(5, outputs))


def sgd(module, rate):
    return torch.optim.SGD(module.parameters(), lr=rate, momentum=0.5)


def updates(loader):
    """Yield (update, epoch, batch) over all epochs."""
    batches = ((epoch, batch) for epoch in range(EPOCHS) for batch in loader)
    for step, (epoch, batch) in enumerate(batches):
        yield step, epoch, batch


def descend(optimizer, rate, loss, clip=None):
    (group,) = optimizer.param_groups
    group["lr"] = rate
    optimizer.zero_grad()
    loss.backward()
    if clip:
        nn.utils.clip_grad_norm_(group["params"], clip)
    optimizer.step()


class Adversarial(harness.Task):
    start = 4

    def __init__(self):
        self.discriminator = network(3, 1)

    def loss(self, model, batch):
        rebuilt = model(batch[0])
        error = mse_loss(rebuilt, batch[0])
        if self.engine_step < self.start:
            return error
        return error + softplus(-self.discriminator(rebuilt)).mean()

    def discriminator_loss(self, model, batch):
        # Nothing is detached, so this loss leaves gradients on the autoencoder too.
        real = softplus(-self.discriminator(batch[0])).mean()
        return {"loss": real + softplus(self.discriminator(model(batch[0]))).mean(), "real": real}


def autoencoder():
    model = network(3, 3)
    task = Adversarial()
    loader = shuffled(points())
    main = sgd(model, 0.1)
    second = sgd(task.discriminator, 0.2)

    def plain_loop():
        for step, _, batch in updates(loader):
            task.engine_step = step
            descend(main, 0.1, task.loss(model, batch), CLIP)
            if step >= 4:
                descend(
                    second, 0.2 * 0.9**step, task.discriminator_loss(model, batch)["loss"], CLIP
                )

    extra = harness.ExtraOptimizer(
        optimizer=second, schedule=Exponential(gamma=0.9), loss="discriminator_loss", start=4
    )
    arguments = {
        "model": model,
        "optimizer": main,
        "optimizers": {"discriminator": extra},
        "schedule": Constant(),
        "data": Loaders(train=loader, val=DataLoader(points(seed=2), 5)),
        "task": task,
    }
    return Case(arguments, plain_loop, {"grad_clip": CLIP})


class Wasserstein(harness.Task):
    def loss(self, model, batch):
        real, rows = batch
        fake = model["generator"](noise(self.engine_step, rows, 2)).detach()
        mixed = torch.lerp(real, fake, noise(self.engine_step, rows, 1).sigmoid()).requires_grad_()
        (slope,) = torch.autograd.grad(model["critic"](mixed).sum(), mixed, create_graph=True)
        penalty = (slope.norm(dim=1) - 1).square().mean()
        return (model["critic"](fake) - model["critic"](real)).mean() + penalty

    def generator_loss(self, model, batch):
        return -model["critic"](model["generator"](noise(self.engine_step, batch[1], 2))).mean()


def wgan_gp():
    model = nn.ModuleDict({"critic": network(3, 1), "generator": network(2, 3)})
    task = Wasserstein()
    loader = shuffled(points(), drop_last=True)
    main = sgd(model["critic"], 0.05)
    second = sgd(model["generator"], 0.1)

    def plain_loop():
        for step, _, batch in updates(loader):
            task.engine_step = step
            descend(main, 0.05, task.loss(model, batch))
            if step % 5 == 1:
                descend(second, 0.1, task.generator_loss(model, batch))

    extra = harness.ExtraOptimizer(
        optimizer=second, schedule=Constant(), loss=task.generator_loss, start=1, every=5
    )
    arguments = {
        "model": model,
        "optimizer": main,
        "optimizers": {"generator": extra},
        "schedule": Constant(),
        "data": Loaders(train=loader),
        "task": task,
    }
    return Case(arguments, plain_loop)


class TokenBudget:
    """Fills each batch up to a budget, in an order of its own. Epochs differ in length."""

    def __init__(self, dataset, tokens=20):
        self.lengths = [len(sequence) for sequence in dataset]
        self.tokens = tokens
        self.random = random.Random(0)

    def __iter__(self):
        batch = []
        for row in self.random.sample(range(len(self.lengths)), len(self.lengths)):
            if sum(self.lengths[r] for r in [*batch, row]) > self.tokens:
                yield batch
                batch = []
            batch.append(row)
        yield batch


def sequences(seed=0):
    generator = seeded(seed)
    return [torch.randint(7, (3 + row % 9,), generator=generator) for row in range(SIZE)]


def pad(examples):
    inputs = pad_sequence([tokens[:-1] for tokens in examples], batch_first=True)
    return inputs, pad_sequence([tokens[1:] for tokens in examples], True, padding_value=-100)


def bigrams():
    return nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7))


def token_budget():
    model = bigrams()
    loader = DataLoader(sequences(), batch_sampler=TokenBudget(sequences()), collate_fn=pad)
    optimizer = sgd(model, 0.3)

    def plain_loop():
        for step, epoch, (inputs, targets) in updates(loader):
            rate = 0.3 * ((1 + (step / 10) ** 2) * (1 + (epoch / 2) ** 2)) ** -0.25
            descend(optimizer, rate, cross_entropy(model(inputs).transpose(1, 2), targets))

    validation = DataLoader(sequences(1), batch_sampler=TokenBudget(sequences(1)), collate_fn=pad)
    arguments = {
        "model": model,
        "optimizer": optimizer,
        "schedule": Eden(warmup_steps=0, lr_batches=10, lr_epochs=2),
        "data": Loaders(train=loader, val=validation),
        "task": NextToken(),
    }
    return Case(arguments, plain_loop)


def weighted():
    model = network(3, 2)
    labels = (torch.arange(SIZE) < 4).long()
    sampler = WeightedRandomSampler(1 + 4.0 * labels, 15, generator=seeded(3))
    loader = DataLoader(TensorDataset(points().tensors[0], labels), 4, sampler=sampler)
    optimizer = sgd(model, 0.1)

    def plain_loop():
        for _, _, (inputs, targets) in updates(loader):
            descend(optimizer, 0.1, cross_entropy(model(inputs), targets))

    validation = DataLoader(TensorDataset(points(seed=2).tensors[0], labels), 8)
    arguments = {
        "model": model,
        "optimizer": optimizer,
        "schedule": Constant(),
        "data": Loaders(train=loader, val=validation),
        "task": Classification(),
    }
    return Case(arguments, plain_loop)


class Denoising(harness.Task):
    def loss(self, model, batch):
        clean, rows = batch
        added = noise(self.engine_step, rows, 3)
        angle = noise(self.engine_step, rows, 1).sigmoid() * math.pi / 2
        noisy = clean * angle.cos() + added * angle.sin()
        return mse_loss(model(torch.cat([noisy, angle], dim=1)), added)


def diffusion():
    model = network(4, 3)
    task = Denoising()
    loader = shuffled(points())
    optimizer = sgd(model, 0.1)

    def plain_loop():
        total = 0
        for step, _, batch in updates(loader):
            task.engine_step = step
            descend(optimizer, 0.1, task.loss(model, batch))
            total = 0.8 * total + 0.2 * nn.utils.parameters_to_vector(model.parameters()).detach()
        return total / (1 - 0.8 ** (step + 1))

    arguments = {
        "model": model,
        "optimizer": optimizer,
        "schedule": Constant(),
        "data": Loaders(train=loader),
        "task": task,
        "hooks": {"average": WeightAverage(decay=0.8)},
    }
    return Case(arguments, plain_loop)


CASES = {case.__name__: case for case in (autoencoder, wgan_gp, token_budget, weighted, diffusion)}


def make(name):
    """Return new objects of a case, with the same weights each time."""
    torch.manual_seed(0)
    return CASES[name]()


def trained(name, folder, **trainer):
    """Train a case with the harness, and return it."""
    case = make(name)
    harness.fit(**case.fit_arguments(**trainer), folder=folder)
    return case


if __name__ == "__main__":
    import os

    import harness.run.lifecycle

    harness.run.lifecycle.draw_curves = lambda *arguments: None
    for name in CASES:
        torch.save(trained(name, name).weights(), f"{name}-{os.environ['RANK']}.pt")
        trained(name, f"{name}-paused", stop_at=5)
        trained(name, f"{name}-paused")
