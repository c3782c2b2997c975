"""Write a run's weights in forms that need no harness to open."""

from __future__ import annotations

import json
import logging
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from harness.config.plan import Plan
from harness.errors import InputError, join_names
from harness.run.base import is_mark
from harness.run.saved import SavedCheckpoint
from harness.system.files import atomic_dir

log = logging.getLogger(__name__)


def export(saved: SavedCheckpoint, out: Path) -> list[str]:
    """Returns the names of the files. Only a pretrained option's model is built for it."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError("--out", f"{out} is not an empty folder, and nothing is overwritten")
    state, info = saved.with_weights(), saved.checkpoint.data
    weights = state.evaluated_model or state.model
    is_pretrained = "_target_" in state.config["model"] and Plan(state.config).pretrained(None)
    model, option = saved.built() if is_pretrained else (None, None)
    with atomic_dir(out) as folder:
        frozen = (
            (
                n
                for n, _ in model.named_parameters()
                if "lora_" not in n and "modules_to_save" not in n
            )
            if model
            else ()
        )
        intact = all(is_mark(weights[name]) for name in frozen)
        if not (
            model and option and option.export(model.eval(), info, state.config, folder, intact)
        ):
            if others := [name for name, value in weights.items() if not isinstance(value, Tensor)]:
                log.warning(
                    "left out, since safetensors holds only tensors: %s", join_names(others)
                )
            # A copy under each name of a tied weight, so that a strict load_state_dict takes it.
            tensors = {
                n: t.to_dense().contiguous().clone() for n, t in weights.items() if n not in others
            }
            save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        square = {"size": info.resized_to, "interpolation": "bicubic", "crop": "centre"}
        described = {
            "classes": info.classes,
            "input_shape": info.input_shape,
            "resize": square if info.resized_to else None,
            "mean": info.mean,
            "std": info.std,
            "step": state.step,
        }
        text = json.dumps(described, indent=2, ensure_ascii=False)
        (folder / "preprocessing.json").write_text(text + "\n", "utf-8", "backslashreplace")
    return sorted(path.name for path in out.iterdir())
