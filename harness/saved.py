"""Find a saved state from what a user points at."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torch import nn

from harness.engine import checkpoint
from harness.errors import InputError


def find(where: Path, best: bool = False) -> tuple[Path, dict[str, Any]]:
    """A checkpoint file, or a run folder's newest whole one, or its best."""
    if not where.is_dir():
        if best:
            raise InputError(where, "is not a run folder, so there is no best checkpoint to choose")
        return where, checkpoint.read(where)
    store = checkpoint.Checkpoints(where if where.name == "checkpoints" else where / "checkpoints")
    state = store.newest()
    if state is None:
        raise InputError(where, "has no checkpoint")
    if best:
        if state["progress"]["best"] is None:
            raise InputError(where, "has not been evaluated, so it has no best checkpoint")
        state = checkpoint.read(store.path(state["progress"]["best"]["step"]))
    return store.path(state["step"]), state


def of_a_run(where: Path, best: bool = False) -> tuple[Path, dict[str, Any]]:
    """As `find`, but refusing a bare state dict."""
    path, state = find(where, best)
    if not {"format", "config"} <= set(state):
        raise InputError(
            path, "is not a checkpoint of a run. To start from bare weights, use init_from="
        )
    return path, state


def load_weights(model: nn.Module, path: Path, state: dict[str, Any]) -> None:
    """Load the weights that were evaluated, or a bare state dict."""
    weights = state.get("evaluated_model") or state.get("model", state)
    try:
        model.load_state_dict(weights)
    except (RuntimeError, TypeError) as error:
        cause = " ".join(str(error).split())[:400]
        raise InputError(path, f"does not fit the model. {cause}") from error


def init_from(where: str, model: nn.Module) -> None:
    try:
        load_weights(model, *find(Path(where)))
    except InputError as error:
        raise InputError("init_from", str(error)) from error
