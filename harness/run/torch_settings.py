"""Apply the `trainer` keys that are process-wide settings of torch."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from harness.engine.trainer import Trainer
from harness.engine.world import World

log = logging.getLogger(__name__)


@contextmanager
def torch_settings(trainer: Trainer) -> Iterator[None]:
    """Set threads, TF32 and determinism, and put them back for the next job or the script."""
    cudnn = torch.backends.cudnn
    with ExitStack() as undo:

        def assign(owner: object, name: str, value: bool) -> None:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(trainer.threads or torch.get_num_threads())
        assign(cudnn, "benchmark", cudnn.benchmark and not trainer.deterministic)
        if trainer.tf32 is not None:
            assign(torch.backends.cuda.matmul, "allow_tf32", trainer.tf32)
            assign(cudnn, "allow_tf32", trainer.tf32)
        if trainer.deterministic is not None:
            assign(cudnn, "deterministic", trainer.deterministic)
            undo.callback(
                torch.use_deterministic_algorithms,
                torch.are_deterministic_algorithms_enabled(),
                warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
            )
            torch.use_deterministic_algorithms(trainer.deterministic)
        if trainer.deterministic:  # cuBLAS reads this when it is first used
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        yield


def warn_of_ineffective_settings(trainer: Trainer, world: World) -> None:
    """Warn of the settings that do nothing on this device or this number of ranks."""
    if trainer.tf32 and world.device.type != "cuda":
        log.warning("trainer.tf32: has no effect on %s. It is for CUDA", world.device.type)
    if trainer.shard and world.size == 1:
        log.warning("trainer.shard: has no effect on one rank, which holds the whole model")
