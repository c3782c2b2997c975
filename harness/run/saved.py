"""Find a saved state from what a user points at."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from harness.config.plan import Plan
from harness.engine.attributes import Attributes
from harness.engine.modes import in_eval, set_modes
from harness.errors import InputError
from harness.models.pretrained import Pretrained
from harness.run.base import Base
from harness.store import checkpoint
from harness.store.folder import RunFolder
from harness.store.schema import Checkpoint

_WRAPPER = re.compile(r"^module\.|\b_orig_mod\.")


@dataclass(frozen=True)
class SavedCheckpoint:
    """A checkpoint, and where it was found."""

    file: Path
    checkpoint: Checkpoint

    @classmethod
    def find(cls, where: Path, best: bool = False) -> SavedCheckpoint:
        """A checkpoint file, or a run folder's newest whole one, or its best."""
        if not where.is_dir():
            if best:
                cause = "is not a run folder, so there is no best checkpoint to choose"
                raise InputError(where, cause)
            return cls(where, checkpoint.read(where, mapped=True))
        store = checkpoint.Checkpoints(
            where if where.name == "checkpoints" else where / "checkpoints"
        )
        state = store.newest(mapped=True)
        if state is None:
            raise InputError(where, "has no checkpoint")
        if best:
            if state.progress.best is None:
                raise InputError(where, "has not been evaluated, so it has no best checkpoint")
            state = checkpoint.read(store.path(state.progress.best["step"]), mapped=True)
        return cls(store.path(state.step), state)

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.file.parent.parent)

    @property
    def base(self) -> Base:
        return Base(self.folder.path)

    def with_weights(self) -> Checkpoint:
        """The checkpoint, with the model's weights in it even if they were saved in shards."""
        if not self.checkpoint.shards:
            return self.checkpoint
        from harness.distributed.checkpoint import read_unsharded

        return read_unsharded(self.checkpoint, self.file, ["model"])

    def built(self) -> tuple[nn.Module, Pretrained | None]:
        """The model that its config describes, with its weights, and the option that made it."""
        plan = Plan(self.checkpoint.config)
        with torch.random.fork_rng(devices=[]):
            option = plan.pretrained(self.base.path)
            model = plan.model(self.checkpoint.data, option)
        self.load_into(model)
        return model, option

    def load_into(self, model: nn.Module) -> None:
        """Load the weights that were evaluated."""
        state, before = self.base.filled(self.with_weights(), model), in_eval(model)
        set_modes(model, state.flags.in_eval if state.flags else ())  # a mode may rewrite weights
        _load(model, state.evaluated_model or state.model, self.file)
        set_modes(model, before)
        Attributes(model).assign(state.flags.attributes if state.flags else {})


def init_from(where: str, model: nn.Module) -> None:
    """Take the weights of a run, of a checkpoint, or of a file that holds a bare state dict."""
    path = Path(where)
    try:
        content = {} if path.is_dir() else checkpoint.load(path)
        if path.is_dir() or checkpoint.is_of_a_run(content):
            SavedCheckpoint.find(path).load_into(model)
        else:
            _load(model, content.get("evaluated_model") or content.get("model", content), path)
    except InputError as error:
        raise InputError("init_from", str(error)) from error


def _load(model: nn.Module, weights: Mapping[str, Any], path: Path) -> None:
    try:
        # `torch.compile` and DataParallel put their own name before each key.
        own = {_WRAPPER.sub("", name): name for name in model.state_dict()}
        if own.keys() == {_WRAPPER.sub("", name) for name in weights} and [*own.values()] != [
            *weights
        ]:
            weights = {own[_WRAPPER.sub("", name)]: value for name, value in weights.items()}
        model.load_state_dict(weights)
    except (RuntimeError, TypeError) as error:
        cause = " ".join(str(error).split())[:400]
        raise InputError(path, f"does not fit the model. {cause}") from error
