"""What a user might plug into a fine-tune: a hook, a task and a dataset."""

import torch

from harness import Hook
from harness.tasks import NextToken


class SetAttribute(Hook):
    """Changes a number of one of the model's modules, which neither weights nor a config hold."""

    def __init__(self, module, name, value):
        self.module = module
        self.name = name
        self.value = value

    def on_step_start(self, engine):
        setattr(engine.model.get_submodule(self.module), self.name, self.value)


class Passing(NextToken):
    """A subclass that changes nothing."""

    def predict(self, model, batch):
        return super().predict(model, batch)


class LabelledTokens(torch.utils.data.Dataset):
    """Eight rows of four tokens, whose labels go round the classes."""

    def __init__(self, classes):
        self.classes = list(classes)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return {"input_ids": torch.arange(3, 7) + index, "labels": index % len(self.classes)}
