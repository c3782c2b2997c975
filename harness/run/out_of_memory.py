"""Turn running out of memory into the command that goes on with less."""

from __future__ import annotations

from pathlib import Path

from harness.config.plan import Plan
from harness.errors import RunError, describe_error
from harness.system.shell import harness_command, short_path

_LONGEST_QUOTE = 160


def explain_out_of_memory(
    error: BaseException, plan: Plan, folder: Path, step: int, largest_pass: int
) -> RunError:
    """Return the error to raise. `largest_pass` is the most examples that a forward pass had."""
    said = describe_error(error)[:_LONGEST_QUOTE]
    opening = f"out of memory at step {step:,} ({said})."
    model = plan.config["model"]
    can_recompute = model.get("activation_checkpointing") is False
    overrides = [f"trainer.micro_batch_size={max(1, (largest_pass + 1) // 2)}"]
    if model.get("activation_checkpointing") or (largest_pass == 1 and can_recompute):
        overrides.append("model.activation_checkpointing=true")

    if largest_pass == 1 and not can_recompute:
        advice = "Each pass has one example already, so it takes a smaller model or shorter inputs"
    elif plan.objects:
        advice = (
            f"To go on from the last checkpoint, give the Trainer {overrides[0].partition('.')[2]}"
        )
    else:
        command = harness_command("resume", short_path(folder), *overrides)
        advice = f"To go on from the last checkpoint, with the same batches:\n  {command}"
    return RunError(f"{opening} {advice}")
