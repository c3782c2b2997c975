"""The user's code that the stored runs name. Like them, what is here never changes."""

import torch
from torch import nn

import harness
from harness.data import Digits, Jsonl
from harness.hooks import WeightAverage
from harness.models import MLP
from harness.schedules import Explicit, Linear
from harness.tasks import Classification, NextToken


class Points(torch.utils.data.Dataset):
    def __len__(self):
        return 7

    def __getitem__(self, index):
        return torch.tensor([index / 7, 1 - index / 3]), torch.tensor(index / 5)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (Points()[i] for i in range(7))


class HalfFrozen(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 1))


class ThawAndAdd(harness.Hook):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, engine):
        if engine.step == self.step:
            group = {"params": list(engine.model[0].requires_grad_().parameters()), "lr": 0.01}
            engine.optimizer.add_param_group(group)


class Padded(torch.utils.data.Dataset):
    """Row i has 1 + i % 4 real targets, and a name."""

    def __len__(self):
        return 8

    def __getitem__(self, index):
        tokens = (torch.arange(4) + index) % 5
        return {
            "tokens": tokens,
            "labels": tokens.roll(1).masked_fill(torch.arange(4) > index % 4, -100),
            "name": f"row {index}",
        }


class Bigram(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte, self.mix, self.out = nn.Embedding(5, 3), nn.Linear(3, 3), nn.Linear(3, 5)

    def forward(self, tokens, name):
        return self.out(self.mix(self.wte(tokens)))


class Copies(Padded):
    """The labels are the tokens themselves, as in Hugging Face's convention."""

    def __getitem__(self, index):
        row = super().__getitem__(index)
        return row | {"labels": row["tokens"].masked_fill(torch.arange(4) > 1 + index % 3, -100)}


class OwnPredict(NextToken):
    def predict(self, model, batch):
        return model(batch["tokens"], batch["name"]), batch["labels"]


class Pets(torch.utils.data.Dataset):
    classes = ("cat", "dog")

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return {"input_ids": torch.tensor([index, 1]), "labels": torch.tensor(index % 2)}


def publish_classifier(folder):
    """Write the model that 2/unstarted_classifier names, whose classes are not `Pets`'."""
    from transformers import BertConfig, BertForSequenceClassification

    config = BertConfig(
        vocab_size=4,
        hidden_size=2,
        intermediate_size=2,
        num_hidden_layers=1,
        num_attention_heads=1,
        id2label={0: "bad", 1: "good"},
    )
    model = BertForSequenceClassification(config)
    model.save_pretrained(folder)
    return model


def fit(folder, stop_at=None):
    """Train the run in 1/fit."""
    torch.manual_seed(0)
    model = MLP((1, 8, 8), 10, width=2)
    groups = [{"params": model[1].parameters()}, {"params": model.head.parameters(), "lr": 0.5}]
    return harness.fit(
        model=model,
        optimizer=torch.optim.SGD(groups, 0.1, momentum=0.5),
        schedule=Explicit(file="rates.csv"),
        data=Digits(limit=16, batch_size=4),
        task=Classification(),
        trainer=harness.Trainer(duration=12, stop_at=stop_at, device="cpu", keep_checkpoints=1),
        folder=folder,
        hooks={"tensorboard": None, "mean": WeightAverage(0.5)},
    )


def fit_with_class_weights(folder, stop_at=None):
    """Train the run in 2/weighted, whose task has class weights and scores."""
    torch.manual_seed(0)
    model = MLP((1, 8, 8), 10, width=2)
    return harness.fit(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.1, momentum=0.5),
        schedule=Linear(),
        data=Digits(limit=16, batch_size=4),
        task=Classification(class_weights=[1, 2, 3, 4, 5] * 2, scores=["f1", "auroc"]),
        trainer=harness.Trainer(
            duration=12, stop_at=stop_at, eval_every=6, device="cpu", keep_checkpoints=1
        ),
        folder=folder,
        hooks={"tensorboard": None},
    )


def fit_on_rows_of_text(folder, stop_at=None):
    """Train the run in 2/fit_jsonl."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(384, 1), nn.Linear(1, 384, bias=False))
    return harness.fit(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.1),
        schedule=Linear(),
        data=Jsonl(path="rows.jsonl", tokenizer="tokenizer", batch_size=4, val_fraction=0.25),
        task=NextToken(),
        trainer=harness.Trainer(
            duration=12, stop_at=stop_at, eval_every=6, device="cpu", keep_checkpoints=1
        ),
        folder=folder,
        hooks={"tensorboard": None},
    )
