"""Find a checkpoint from what a user points at, and get at its weights."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from harness.checks.model_attributes import ModelAttributeTracker
from harness.config.plan import Plan
from harness.engine.modes import modules_in_eval, set_modes
from harness.errors import InputError
from harness.models.adapters import load_adapter_weights
from harness.models.pretrained import Pretrained
from harness.store import checkpoint, migrate
from harness.store.folder import RunFolder
from harness.store.frozen_weights import FrozenWeights, is_placeholder
from harness.store.origins import adapter_file
from harness.store.schema import Checkpoint, Config
from harness.store.sweep import SweepFolder
from harness.store.trust import require_trusted_run
from harness.system.shell import short_path

_WRAPPER_PREFIX = re.compile(r"^module\.|\b_orig_mod\.")
"""What DataParallel and `torch.compile` put into the keys of a state dict."""
_LONGEST_QUOTE = 400


@dataclass(frozen=True)
class SavedCheckpoint:
    """A checkpoint, and the file that it was read from."""

    file: Path
    checkpoint: Checkpoint

    @classmethod
    def find(cls, path: Path, best: bool = False) -> SavedCheckpoint:
        """Read a checkpoint file, or a run folder's newest checkpoint, or its best one."""
        if not path.is_dir():
            if best:
                cause = "is not a run folder, so there is no best checkpoint to choose"
                raise InputError(path, cause)
            return cls(path, checkpoint.read(path, mapped=True))

        folder = path if path.name == "checkpoints" else path / "checkpoints"
        checkpoints = checkpoint.Checkpoints(folder)
        state = checkpoints.newest(mapped=True)
        if state is None:
            raise InputError(path, _why_no_checkpoint(path))
        if best:
            if state.progress.best is None:
                raise InputError(path, "has not been evaluated, so it has no best checkpoint")
            state = checkpoint.read(checkpoints.path(state.progress.best["step"]), mapped=True)
        return cls(checkpoints.path(state.step), state)

    @property
    def folder(self) -> RunFolder:
        """The folder of the run that saved it."""
        return RunFolder(self.file.parent.parent)

    @property
    def base_folder(self) -> Path:
        """That run's `base/`, which describes a pretrained model and may hold frozen weights."""
        return FrozenWeights(self.folder.path).path

    def require_trust(self, trust: bool = False) -> None:
        """Refuse a checkpoint whose config names someone else's code. `trust` accepts it."""
        state = self.checkpoint
        require_trusted_run(self.folder, state.config, trust, state.signatures)

    def with_config(self, config: Config) -> SavedCheckpoint:
        """Return this checkpoint as if it held `config`, such as its own with the secrets given."""
        return replace(self, checkpoint=replace(self.checkpoint, config=config))

    def weights(self, fresh_model: nn.Module | None = None) -> dict[str, Any]:
        """Return the state dict that was evaluated, whether it lies in the file, in shards or
        partly in `base/`. A newly built model can make up for frozen weights that are lost."""
        state = self.checkpoint
        if state.shards:
            from harness.distributed.checkpoint import read_unsharded  # it is slow to import

            state = read_unsharded(state, self.file, ["model"])
        state = FrozenWeights(self.folder.path).restore(state, fresh_model)
        return state.evaluated_model or state.model

    def is_as_published(self, name: str) -> bool:
        """Return whether a weight is a frozen one in `base/`, and so was never trained."""
        weights = self.checkpoint.evaluated_model or self.checkpoint.model
        return is_placeholder(weights[name])

    def load_into(self, model: nn.Module) -> None:
        """Give a model the weights that were evaluated, and the attributes that had changed."""
        weights = self.weights(model)
        flags = migrate.model_flags(self.checkpoint)
        # A change of mode may rewrite weights, so they go in under the modes of their save.
        modes_before = modules_in_eval(model)
        set_modes(model, flags.in_eval)
        _load_state_dict(model, weights, self.file)
        set_modes(model, modes_before)
        ModelAttributeTracker(model).restore(flags.attributes)

    def build_model(self) -> tuple[nn.Module, Pretrained | None]:
        """Return the model that the run's config describes, with its weights, and its option."""
        plan = Plan(self.checkpoint.config)
        with torch.random.fork_rng(devices=[]):  # its first weights must not use the caller's draws
            pretrained = plan.pretrained(self.base_folder)
            model = plan.model(self.checkpoint.data, pretrained)
        self.load_into(model)
        return model, pretrained


def init_from(source: str, model: nn.Module) -> None:
    """Give a model the weights of a run, a checkpoint, an adapter, or a bare state dict."""
    path = Path(source)
    try:
        if adapter_file(path):
            load_adapter_weights(model, path)
            return
        content = {} if path.is_dir() else checkpoint.load(path)
        if path.is_dir() or checkpoint.is_run_checkpoint(content):
            SavedCheckpoint.find(path).load_into(model)
        else:
            weights = content.get("evaluated_model") or content.get("model", content)
            _load_state_dict(model, weights, path)
    except InputError as error:
        raise InputError("init_from", str(error)) from error


def _why_no_checkpoint(folder: Path) -> str:
    """Return the cause for refusing a folder. It says where any weights are, or how to use them."""
    trained_runs = [run for run in SweepFolder(folder).runs() if run.has_checkpoints()]
    if trained_runs:
        example = short_path(trained_runs[-1].path)  # in the folder of a `tune`, that is `final`
        return f"has no checkpoint of its own. Name a run inside it, such as {example}"
    if adapter_file(folder):
        origin = folder
    elif (folder / "model.safetensors").is_file():
        origin = folder / "model.safetensors"
    else:
        return "has no checkpoint"
    override = shlex.quote(f"init_from={short_path(origin)}")
    return f"is an export, and has no checkpoint. To start from its weights, use {override}"


def _load_state_dict(model: nn.Module, weights: Mapping[str, Any], path: Path) -> None:
    try:
        model.load_state_dict(_under_models_keys(weights, model))
    except (RuntimeError, TypeError) as error:
        cause = " ".join(str(error).split())[:_LONGEST_QUOTE]
        raise InputError(path, f"does not fit the model. {cause}") from error


def _under_models_keys(weights: Mapping[str, Any], model: nn.Module) -> Mapping[str, Any]:
    """Rename the weights, if their keys differ from the model's only by a wrapper's prefix."""
    model_keys = list(model.state_dict())
    if list(weights) == model_keys:
        return weights
    by_bare_key = {_WRAPPER_PREFIX.sub("", key): key for key in model_keys}
    bare_weights = {_WRAPPER_PREFIX.sub("", key): value for key, value in weights.items()}
    if bare_weights.keys() != by_bare_key.keys():
        return weights
    return {by_bare_key[key]: value for key, value in bare_weights.items()}
