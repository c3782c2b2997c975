"""Write a run's weights in forms that need no harness to open."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor, nn

from harness.config.plan import Plan
from harness.errors import InputError, join_names
from harness.models.comparison import ExportMismatch
from harness.run.saved import SavedCheckpoint
from harness.store.schema import Checkpoint
from harness.system.files import as_write_error, atomic_dir

log = logging.getLogger(__name__)

_STAGING_FOLDER = "export"
_LEFT_BY_A_KILL = f".{_STAGING_FOLDER}.partial"


def export(saved: SavedCheckpoint, out: Path, merge: bool = False) -> list[str]:
    """Write the checkpoint's model into the folder `out`, and return the names of the files.

    A timm or Hugging Face model is written in its library's format, and is refused if the library
    opens that as another model. Any other is written as a state dict, for which it need not be
    built. With `merge`, a LoRA adapter is added to its base, and the whole model is written.
    """
    if out.exists() and not _is_empty_folder(out):
        raise InputError("--out", f"{out} is not an empty folder, and nothing is overwritten")
    saved.require_trust()
    state = saved.checkpoint
    model = None
    pretrained = None
    if "_target_" in state.config["model"] and Plan(state.config).pretrained(None):
        model, pretrained = saved.build_model()
    if merge:
        if not (pretrained and pretrained.stores_frozen_once):
            raise InputError("--merge", "has no effect: the run has no LoRA adapter of model.lora")
        pretrained.merges_adapter = True

    with _staged(out) as folder:
        has_weights = False
        if model is not None and pretrained:
            base_is_intact = _is_base_intact(saved, model)
            try:
                has_weights = pretrained.export(
                    model.eval(), state.data, state.config, folder, base_is_intact
                )
            except ExportMismatch as mismatch:
                raise InputError(
                    saved.file,
                    f"was not exported, since the export would be another model: {mismatch}. "
                    "harness.load_model gives the run's model",
                ) from mismatch
        if not has_weights:
            _write_state_dict(saved.weights(model), folder / "model.safetensors")
        _write_preprocessing(state, folder / "preprocessing.json")
    return sorted(path.name for path in out.iterdir())


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and all(entry.name == _LEFT_BY_A_KILL for entry in path.iterdir())


@contextmanager
def _staged(out: Path) -> Iterator[Path]:
    """Yield a folder to fill. Its files appear in `out` only if the block ends without an error."""
    if not out.exists():
        with atomic_dir(out.resolve()) as folder:  # `out` may be a link to a folder yet to be made
            yield folder
        return

    # A folder that exists is filled and not replaced: it may be a shell's, or a mount point.
    staging = out / _STAGING_FOLDER
    with atomic_dir(staging) as folder:
        yield folder
    with as_write_error(out):
        for path in list(staging.iterdir()):
            path.rename(out / path.name)
        staging.rmdir()


def _is_base_intact(saved: SavedCheckpoint, model: nn.Module) -> bool:
    """Return whether only the adapter was trained, so that it alone can stand for the model."""
    for name, _ in model.named_parameters():
        is_adapter = "lora_" in name or "modules_to_save" in name
        if not is_adapter and not saved.is_as_published(name):
            return False
    return True


def _write_state_dict(weights: Mapping[str, Any], file: Path) -> None:
    tensors = {}
    left_out = []
    for name, value in weights.items():
        if isinstance(value, Tensor):
            # A copy under each name of a tied weight, so that a strict load_state_dict takes it.
            tensors[name] = value.to_dense().contiguous().clone()
        else:
            left_out.append(name)
    if left_out:
        log.warning("left out, since safetensors holds only tensors: %s", join_names(left_out))
    save_file(tensors, file, {"format": "pt"})


def _write_preprocessing(state: Checkpoint, file: Path) -> None:
    """Write how the inputs were prepared, and what the outputs are called."""
    info = state.data
    resize = None
    if info.resized_to:
        resize = {"size": info.resized_to, "interpolation": "bicubic", "crop": "centre"}
    description = {
        "classes": info.classes,
        "input_shape": info.input_shape,
        "resize": resize,
        "mean": info.mean,
        "std": info.std,
        "step": state.step,
    }
    for key in ("features", "text", "target"):  # the columns of a table
        if key in (info.preparation or {}):
            description[key] = (info.preparation or {})[key]
    text = json.dumps(description, indent=2, ensure_ascii=False)
    # A class is named after a folder, whose name need not be valid UTF-8.
    file.write_text(text + "\n", "utf-8", "backslashreplace")
