"""Awkward models, losses and hooks. To add one, write a function that returns a `Case`."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from harness import Hook, Task
from harness.tasks import Classification, NextToken, OwnLoss, Regression

CASES = {}
"""By name, a function that builds each case from the same seed."""

EXAMPLES = 14
BATCH = 6
UPDATES = 8


def cross_entropy(model, batch, step):
    return F.cross_entropy(model(batch[0]), batch[1])


def own_loss(model, batch, step):
    return model(**batch).loss


def points(labels=lambda: torch.randint(3, ()), shape=(4,)):
    """Return random (input, label) pairs."""
    return [(torch.randn(shape), labels()) for _ in range(EXAMPLES)]


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.1, momentum=0.5, weight_decay=0.01)


@dataclass
class Case:
    """What the harness is given, and what a plain loop does to the same effect."""

    model: nn.Module
    data: list = field(default_factory=points)
    task: Task = field(default_factory=Classification)
    loss: object = cross_entropy
    """The plain loop's: (model, batch, step) to a number. `step` is None when it validates."""
    optimizer: object = sgd
    extra: list = field(default_factory=list)
    """Parameters to train besides the model's."""
    prepare: object = lambda model: model.train()
    """What the plain loop does before its first update."""
    event: object = None
    """(model, optimizer, step), called before each update by a hook and by the plain loop."""
    cut: bool = False
    """Whether the loss depends on how a batch is cut, so the plain loop makes the same cuts."""
    tolerance: float = 2e-5


class Event(Hook):
    """Calls a case's `event` before each update."""

    def __init__(self, event):
        self.event = event

    def on_step_start(self, engine):
        self.event(engine.model, engine.optimizer, engine.step)


def register(cases):
    """Return a decorator that adds a function to `cases`."""

    def add(build):
        def seeded():
            torch.manual_seed(0)
            return build()

        cases[build.__name__] = seeded

    return add


case = register(CASES)


def net(*middle):
    """Return a small classifier of `points`, with these layers after its first."""
    return nn.Sequential(nn.Linear(4, 5), *middle, nn.Tanh(), nn.Linear(5, 3))


def text(labels=lambda tokens, i: tokens.masked_fill(torch.arange(7) < i % 6, -100)):
    """Return rows of tokens with from one to seven targets, and one row with none."""
    rows = [torch.randint(1, 11, (7,)) for _ in range(EXAMPLES)]
    data = [{"input_ids": row, "labels": labels(row, i)} for i, row in enumerate(rows)]
    data[3]["labels"] = torch.full_like(data[3]["labels"], -100)
    return data


def gpt2():
    """Return a tiny GPT-2 without dropout."""
    from transformers import GPT2Config, GPT2LMHeadModel

    settings = {
        "resid_pdrop": 0,
        "embd_pdrop": 0,
        "attn_pdrop": 0,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    return GPT2LMHeadModel(GPT2Config(vocab_size=11, n_embd=8, n_layer=1, n_head=1, **settings))


def bert(head):
    """Return a tiny BERT without dropout, such as `BertForMaskedLM` for the head `MaskedLM`."""
    import transformers

    sizes = {
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "intermediate_size": 8,
    }
    settings = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(vocab_size=11, num_labels=11, **sizes, **settings)
    return getattr(transformers, f"BertFor{head}")(config)


# Language models


@case
def causal():
    return Case(gpt2(), text(), OwnLoss(), own_loss)


@case
def causal_as_next_token():
    return Case(gpt2(), text(), NextToken(), own_loss)


@case
def masked():
    return Case(bert("MaskedLM"), text(), OwnLoss(), own_loss)


@case
def token_classes():
    return Case(bert("TokenClassification"), text(), OwnLoss(), own_loss)


@case
def sequence_classes():
    return Case(bert("SequenceClassification"), text(lambda row, i: row[0]), OwnLoss(), own_loss)


@case
def sequence_to_sequence():
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 1}
    config = T5Config(vocab_size=11, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    data = text(lambda row, i: row.flip(0).masked_fill(torch.arange(7) > i % 7, -100))
    return Case(T5ForConditionalGeneration(config), data, OwnLoss(), own_loss, tolerance=1e-4)


@case
def peft_lora():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, task_type="CAUSAL_LM", fan_in_fan_out=True)
    model = gpt2()
    model.gradient_checkpointing_enable()
    return Case(get_peft_model(model, config), text(), OwnLoss(), own_loss)


class NanoGPT(nn.Module):
    """Tied weights, targets that are shifted already, and -1 for padding."""

    def __init__(self):
        super().__init__()
        self.wte = nn.Embedding(11, 4, max_norm=1.5)
        self.head = nn.Linear(4, 11)
        self.out = nn.Linear(4, 11, bias=False)
        self.out.weight = self.head.weight

    def forward(self, tokens, targets):
        x = self.wte(tokens)
        logits = self.head(x) + self.out(x.tanh())
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=-1), logits


@case
def tied_with_its_own_padding():
    data = [(row["input_ids"], row["labels"].roll(1).clamp(min=-1)) for row in text()]
    return Case(NanoGPT(), data, OwnLoss(), lambda model, batch, step: model(*batch)[0])


class Counting(nn.Embedding):
    """It masks a pad of its own, works time first, and divides by the count itself."""

    def forward(self, input_ids, labels):
        targets = labels.t().masked_fill(labels.t() == 10, -100).flatten()
        logits = super().forward(input_ids.t()).flatten(0, 1)
        return F.cross_entropy(logits, targets, reduction="sum") / (targets != -100).sum()


@case
def a_model_that_counts_by_itself():
    data = text(lambda tokens, i: (tokens % 10).masked_fill(torch.arange(7) < i % 6, 10))
    return Case(Counting(11, 11), data, OwnLoss(), lambda model, batch, step: model(**batch))


class Delayed(nn.Embedding):
    """Shifts its inputs by one position, so that its labels need no shift."""

    def forward(self, tokens):
        return super().forward(F.pad(tokens[:, :-1], (1, 0)))


def over_positions(model, batch, step):
    return F.cross_entropy(model(batch["input_ids"]).transpose(1, 2), batch["labels"])


@case
def a_model_that_shifts_by_itself():
    return Case(Delayed(11, 11), text(), NextToken(), over_positions)


class PerSequence(NextToken):
    """Takes the mean over sequences, where its base class takes it over tokens."""

    def loss(self, model, batch):
        logits, labels = self.predict(model, batch)
        each = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none").sum(1)
        return (each / (labels != -100).sum(1).clamp(min=1)).mean()


@case
def a_subclass_with_another_mean():
    data = text(lambda tokens, i: tokens.flip(0).masked_fill(torch.arange(7) < i % 6, -100))
    task = PerSequence()
    return Case(
        nn.Embedding(11, 11), data, task, lambda model, batch, step: task.loss(model, batch)
    )


# Layers whose mode matters


@case
def loralib_layer():
    import loralib

    model = nn.Sequential(loralib.Linear(4, 5, r=2), nn.Tanh(), nn.Linear(5, 3))
    return Case(model)


@case
def timm_resnet():
    import timm

    model = timm.create_model("test_resnet", num_classes=3)
    model.bn1.eval()
    data = points(shape=(3, 40, 40))

    def prepare(model):
        model.train()
        model.bn1.eval()

    return Case(
        model,
        data,
        prepare=prepare,
        cut=True,
        tolerance=2e-3,
        optimizer=lambda p: torch.optim.SGD(p, 0.001),
    )


@case
def frozen_batch_norm():
    model = net(nn.BatchNorm1d(5).eval(), nn.Dropout().eval())

    def prepare(model):
        model.train()
        model[1].eval()
        model[2].eval()

    return Case(model, prepare=prepare)


@case
def a_model_left_in_eval_mode():
    return Case(net(nn.BatchNorm1d(5)).eval(), cut=True, tolerance=1e-4)


@case
def dropout():
    return Case(net(nn.Dropout(0.3)), cut=True)


# Losses and tasks


class Weighted(Task):
    """Weights the classes, and says what its mean is over."""

    def __init__(self):
        self.weight = torch.tensor([1.0, 10, 0])

    def loss(self, model, batch):
        losses = F.cross_entropy(model(batch[0]), batch[1], self.weight, reduction="none")
        return losses.sum() / self.loss_count(batch)  # 0/0 for the last class alone

    def loss_count(self, batch):
        return self.weight[batch[1]].sum()


@case
def class_weights():
    labels = iter([1, 2, 0, 1, 0, 1, 0, 2, 1, 0, 0, 1, 1, 0])
    weight = torch.tensor([1.0, 10, 0])
    return Case(
        net(),
        points(lambda: torch.tensor(next(labels))),
        Weighted(),
        lambda model, batch, step: F.cross_entropy(model(batch[0]), batch[1], weight),
    )


@case
def soft_labels():
    return Case(net(), points(lambda: torch.randn(3).softmax(0)))


@case
def segmentation():
    data = points(lambda: torch.randint(-3, 3, (6,)), shape=(2, 6))
    return Case(nn.Conv1d(2, 3, 1), [(x, y.masked_fill(y < 0, -100)) for x, y in data])


class Distilled(Task):
    """A learned temperature, a teacher, a ramp by step, a named part and a call past `forward`."""

    def __init__(self):
        self.scale = nn.Parameter(torch.zeros(()))
        self.teacher = net(nn.Dropout()).eval().requires_grad_(False)

    def loss(self, model, batch):
        return self.at(model, batch, self.engine_step)

    def at(self, model, batch, step):
        logits = model[1:](model[0](batch[0])) * self.scale.exp()
        gap = F.mse_loss(logits, self.teacher(batch[0]))
        return {"loss": F.cross_entropy(logits, batch[1]) + step / 8 * gap, "gap": gap}


@case
def a_task_with_parameters():
    task = Distilled()

    def loss(model, batch, step):
        return task.at(model, batch, UPDATES if step is None else step)["loss"]

    return Case(net(), task=task, loss=loss, extra=[task.scale])


class Ramp(Task):
    """It counts the examples that it has seen."""

    def __init__(self):
        self.seen = 0

    def loss(self, model, batch):
        self.seen += len(batch[0])
        return F.cross_entropy(model(batch[0]), batch[1]) * math.tanh(self.seen / 20)

    def metrics(self, model, batch):
        self.loss(model, batch)
        return {"loss": F.cross_entropy(model(batch[0]), batch[1])}


class DeclaredRamp(Ramp):
    """Keeps that count in its `state_dict`."""

    def __init__(self):
        self.counts = {"seen": 0}

    @property
    def seen(self):
        return self.counts["seen"]

    @seen.setter
    def seen(self, count):
        self.counts["seen"] = count

    def state_dict(self):
        return self.counts

    def load_state_dict(self, state):
        self.counts = dict(state)


def ramped(task):
    def loss(model, batch, step):
        return cross_entropy(model, batch, step) if step is None else task.loss(model, batch)

    return Case(net(), task=task, loss=loss, cut=True)


@case
def a_task_with_state():
    return ramped(DeclaredRamp())


@case
def a_task_with_a_bare_counter():
    return ramped(Ramp())


class Drifting(Task):
    """State of every kind that `loss` moves by itself, some of it only later."""

    def __init__(self):
        self.beta = 0.0
        self.late = 1.0
        self.centre = None
        self.counts = {}
        self.teacher = net().requires_grad_(False).eval()

    def loss(self, model, batch):
        if self.counts.get("step") != self.engine_step and model.training:
            self.counts["step"] = self.engine_step
            self.advance(model)
        elif not model.training:
            self.advance(model)  # which must leave no trace
            return cross_entropy(model, batch, None)
        pull = F.mse_loss(model(batch[0]) - self.centre, self.teacher(batch[0]))
        return self.beta * self.late * self.first * cross_entropy(model, batch, None) + pull

    def advance(self, model):
        self.beta = np.minimum(1.0, self.beta + 0.1)
        self.late += 0.1 * (self.engine_step >= 2)
        self.first = getattr(self, "first", 1 + model.training)
        if self.centre is None:
            self.centre = next(model.parameters()).new_zeros(3)
        else:
            self.centre = self.centre + 0.1
        for teacher, student in zip(self.teacher.parameters(), model.parameters(), strict=True):
            teacher.lerp_(student.detach(), 0.1)

    def state_dict(self):
        return dict(self.counts)

    def load_state_dict(self, state):
        self.counts = dict(state)


@case
def a_task_that_drifts():
    task = Drifting()

    def loss(model, batch, step):
        task.engine_step = step or 0
        return task.loss(model, batch)

    return Case(net(), task=task, loss=loss)


# Hooks that change the model or the optimizer


@case
def thawed_and_frozen_by_a_hook():
    def event(model, optimizer, step):
        if step == 2:
            model[0].requires_grad_(True)
            model[1].eval()
        if step == 3:
            model[-1].bias.requires_grad_(False)

    model = net(nn.Dropout(0.0), nn.LayerNorm(5))
    model[0].requires_grad_(False)
    return Case(
        model, event=event, optimizer=lambda p: torch.optim.AdamW(p, 0.01, eps=1e-3, fused=True)
    )


@case
def a_group_added_by_a_hook():
    def event(model, optimizer, step):
        if step == 2:
            optimizer.add_param_group(
                {"params": model[0].requires_grad_().parameters(), "lr": 0.05}
            )

    model = net()
    model[0].requires_grad_(False)
    return Case(model, event=event, optimizer=lambda ps: sgd([p for p in ps if p.requires_grad]))


@case
def settings_changed_by_a_hook():
    def event(model, optimizer, step):
        if step == 3:
            optimizer.param_groups[0].update(weight_decay=0.1, momentum=0.9)
            model[1].negative_slope = 0.0

    return Case(net(nn.LeakyReLU(0.5)), event=event)


# Unusual parameters


@case
def reparameterised():
    model = net(nn.Linear(5, 5))
    nn.utils.parametrizations.weight_norm(model[0])
    nn.utils.parametrizations.orthogonal(model[1])
    return Case(model)


@case
def spectral_norm():
    model = net()
    nn.utils.parametrizations.spectral_norm(model[0])
    return Case(model, cut=True)


@case
def pruned():
    from torch.nn.utils import prune

    model = net()
    prune.l1_unstructured(model[0], "weight", 0.3)
    return Case(model)


class Lazy(nn.LazyLinear):
    """Starts from fixed weights, whenever it is that it learns its shape."""

    def reset_parameters(self):
        if not self.has_uninitialized_params() and self.in_features:
            self.weight.data.copy_(torch.arange(20.0).sin().view(5, 4))
            self.bias.data.zero_()


@case
def lazy():
    model = nn.Sequential(Lazy(5), nn.Tanh(), nn.Linear(5, 3))
    return Case(model, prepare=lambda m: m(torch.zeros(1, 4)))


class Recomputed(nn.Sequential):
    """Recomputes all but its first layer in the backward pass."""

    def forward(self, x):
        x = self[0](x)
        return checkpoint(self[1:], x, use_reentrant=True) if x.requires_grad else self[1:](x)

    def __getitem__(self, index):
        return nn.Sequential(*self)[index]


@case
def reentrant_checkpointing():
    return Case(Recomputed(*net()))


class Experts(nn.Module):
    """Each example uses one expert, and one expert is never used."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(4, 3) for _ in range(4))
        self.register_buffer("calls", torch.zeros(2, 3).t())

    def forward(self, x):
        self.calls += not self.training
        return torch.stack([self.experts[int(row[:3].argmax())](row) for row in x])


@case
def unused_parameters():
    return Case(Experts())


@case
def sparse_gradients():
    model = nn.Sequential(nn.EmbeddingBag(11, 4, sparse=True), nn.Linear(4, 3))
    data = [(torch.randint(11, (3,)), torch.randint(3, ())) for _ in range(EXAMPLES)]
    return Case(model, data, optimizer=lambda p: torch.optim.Adagrad(p, 0.1))


@case
def half_precision():
    data = [(x.bfloat16(), y) for x, y in points()]
    return Case(net().bfloat16(), data, tolerance=0.03)


@case
def wrapped():
    return Case(torch.compile(net(), backend="eager"))


# Optimizers that take a closure


@case
def a_closure():
    data = [(x.double(), y.double()) for x, y in points(lambda: torch.randn(3))]
    return Case(
        net().double(),
        data,
        Regression(),
        lambda model, batch, step: F.mse_loss(model(batch[0]), batch[1]),
        lambda p: torch.optim.LBFGS(p, 0.1, max_iter=3),
    )


class Sharp(torch.optim.SGD):
    """As SAM: it climbs along the gradient, and descends by the one that it finds there."""

    def step(self, closure=None):
        assert closure is not None, "Sharp requires a closure"
        moves = [(p, 0.1 * p.grad) for p in self.param_groups[0]["params"]]
        for p, move in moves:
            p.data += move
        closure()
        for p, move in moves:
            p.data -= move
        super().step()


@case
def a_second_gradient():
    return Case(net(), optimizer=lambda p: Sharp(p, 0.1))
