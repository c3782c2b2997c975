"""Choose a device, and set torch up for a run."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from harness.engine.trainer import Trainer

log = logging.getLogger(__name__)


@contextmanager
def torch_settings(trainer: Trainer) -> Iterator[None]:
    """torch's are process-wide, so they are put back for the next job, or the calling script."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    with ExitStack() as undo:

        def assign(owner: object, name: str, value: bool) -> None:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(trainer.threads or torch.get_num_threads())
        assign(cudnn, "benchmark", cudnn.benchmark and not trainer.deterministic)
        if trainer.tf32 is not None:
            assign(matmul, "allow_tf32", trainer.tf32)
            assign(cudnn, "allow_tf32", trainer.tf32)
        if trainer.deterministic is not None:
            assign(cudnn, "deterministic", trainer.deterministic)
            undo.callback(
                torch.use_deterministic_algorithms,
                torch.are_deterministic_algorithms_enabled(),
                warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
            )
            torch.use_deterministic_algorithms(trainer.deterministic)
        if trainer.deterministic:  # cuBLAS reads it when it is first used
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        yield


def warn_of_idle_settings(trainer: Trainer, device: torch.device, ranks: int) -> None:
    if trainer.tf32 and device.type != "cuda":
        log.warning("trainer.tf32: has no effect on %s. It is for CUDA", device.type)
    if trainer.shard and ranks == 1:
        log.warning("trainer.shard: has no effect on one rank, which holds the whole model")
