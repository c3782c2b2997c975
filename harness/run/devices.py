"""Choose a device, and set torch up for a run."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from harness.engine.trainer import Trainer
from harness.errors import FullKeyError

log = logging.getLogger(__name__)


def choose_device(name: str, slot: int = 0) -> torch.device:
    """`auto` is CUDA, else MPS, else the CPU. `slot` deals ranks and jobs round the GPUs."""
    name = str(name).lower()
    if name == "auto":
        mps = torch.backends.mps.is_available()
        name = "cuda" if torch.cuda.is_available() else "mps" if mps else "cpu"
    kind, _, index = name.partition(":")
    if (
        not hasattr(getattr(torch, kind, None), "device_count")
        or kind == "accelerator"
        or (index and not index.isdigit())
    ):
        raise FullKeyError("trainer.device", f"must be auto, cpu, mps, cuda or cuda:N, not {name}")
    if kind == "cpu":
        return torch.device("cpu")
    module = torch.get_device_module(kind)
    if int(index or 0) >= (count := module.device_count()):
        raise FullKeyError(
            "trainer.device", f"{name} is not available: torch finds {count} of them"
        )
    device = torch.device(kind, int(index) if index else slot % count)
    if hasattr(module, "set_device"):
        module.set_device(device)
    return device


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
