"""The device this process trains on, and the other ranks if torchrun started some."""

from __future__ import annotations

import os
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.rendezvous import rendezvous

from harness.errors import FullKeyError, InputError, RunError

T = TypeVar("T")
Number = TypeVar("Number", float, Tensor)

_BUCKET = 2**24


@dataclass(frozen=True)
class World:
    """This process among the ranks of a run. Every rank must call each method alike."""

    device: torch.device
    rank: int = 0
    size: int = 1
    control: Any = None
    """A CPU group for decisions, so that agreeing on one never waits for a GPU."""

    def highest(self, *values: int) -> tuple[int, ...]:
        if self.size == 1:
            return values
        tensor = torch.tensor(values, dtype=torch.int64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.control)
        return tuple(tensor.tolist())

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.control)
        return values

    def on_first(self, work: Callable[[], T]) -> T:
        """Do `work` on rank 0, and give every rank its result or its refusal."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome = [work()]
            except (InputError, RunError) as error:
                outcome = [error]
        dist.broadcast_object_list(outcome, 0, self.control)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return cast(T, outcome[0])

    def total(self, value: Number) -> Number:
        """The sum over the ranks. A tensor stays on its device."""
        if self.size == 1:
            return value
        if isinstance(value, Tensor):
            dist.all_reduce(summed := value.clone())
            return summed
        dist.all_reduce(number := torch.tensor(value, dtype=torch.float64), group=self.control)
        return number.item()

    def match_first(self, tensors: Sequence[Tensor]) -> None:
        """Give every rank the values of rank 0. Sparse and expanded tensors are constants."""
        dense = [t.detach() for t in tensors if t.layout == torch.strided]
        writable = [t for t in dense if t.is_contiguous() or 0 not in t.stride()]
        _in_buckets(writable, lambda flat: dist.broadcast(flat.view(torch.uint8), 0))

    def average_gradients(self, parameters: Sequence[Tensor]) -> None:
        """After the last backward pass, so that it holds for any model: DDP's hooks need the graph
        to be known. A parameter that no rank used keeps no gradient, as in one process."""
        kinds = self.highest(*(0 if p.grad is None else 1 + p.grad.is_sparse for p in parameters))
        dense = []
        for parameter, kind in zip(parameters, kinds, strict=True):
            own = parameter.grad
            if kind == 2:
                found = (g for g in self.gather(own if own is None else own.cpu()) if g is not None)
                parameter.grad = (reduce(torch.add, found) / self.size).to(parameter.device)
            elif kind:
                parameter.grad = torch.zeros_like(parameter) if own is None else own
                dense.append(parameter.grad)
        _in_buckets(dense, lambda flat: dist.all_reduce(flat.div_(self.size)))


def _in_buckets(tensors: Sequence[Tensor], exchange: Callable[[Tensor], object]) -> None:
    """Exchange many tensors in a few messages, always in the same order."""
    buckets: defaultdict[object, list[Tensor]] = defaultdict(list)
    for tensor, end in zip(tensors, accumulate(t.numel() for t in tensors), strict=True):
        buckets[tensor.dtype, end // _BUCKET].append(tensor)
    for bucket in buckets.values():
        exchange(flat := torch.cat([tensor.reshape(-1) for tensor in bucket]))
        for tensor, own in zip(bucket, flat.split([t.numel() for t in bucket]), strict=True):
            tensor.copy_(own.view(tensor.shape))


def choose_device(name: str, slot: int = 0) -> torch.device:
    """`auto` is CUDA, else MPS, else the CPU. `slot` deals ranks and jobs round the GPUs."""
    name = str(name).lower()
    if name == "auto":
        mps = torch.backends.mps.is_available()
        name = "cuda" if torch.cuda.is_available() else "mps" if mps else "cpu"
    kind, _, index = name.partition(":")
    if kind not in ("cpu", "cuda", "mps") or (index and not index.isdigit()):
        raise FullKeyError("trainer.device", f"must be auto, cpu, mps, cuda or cuda:N, not {name}")
    if kind == "cpu":
        return torch.device("cpu")
    count = torch.get_device_module(kind).device_count()
    if int(index or 0) >= count:
        raise FullKeyError(
            "trainer.device", f"{name} is not available: torch finds {count} of them"
        )
    device = torch.device(kind, int(index) if index else slot % count)
    if kind == "cuda":
        torch.cuda.set_device(device)
    return device


@contextmanager
def joined(device_name: str, slot: int = 0) -> Iterator[World]:
    """Join the ranks that torchrun started, if it did."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "RANK" not in os.environ:
        yield World(choose_device(device_name, slot))
        return
    if device_name == "auto" and not torch.cuda.is_available():
        device_name = "cpu"  # MPS has no collectives
    if ":" in device_name and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
        raise FullKeyError("trainer.device", f"every rank would share {device_name}: write cuda")
    device = choose_device(device_name, int(os.environ.get("LOCAL_RANK", 0)))
    ours = not dist.is_initialized()
    if ours:
        store, rank, size = next(rendezvous("env://"))
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(
            backend, store=_unused_part(store, rank, size), rank=rank, world_size=size
        )
    try:
        yield World(device, dist.get_rank(), dist.get_world_size(), dist.new_group(backend="gloo"))
    finally:
        if ours:
            dist.destroy_process_group()


def _unused_part(store: Any, rank: int, size: int) -> Any:
    """A prefix of the store that only the ranks now alive have seen.

    torchrun keeps its store through a restart, so a rank that came back first would read the
    address of a dead one. Its restart count won't do as a prefix, since agents count differently.
    So each rank asks under a random name, and rank 0 answers until all have taken its own.
    """
    name = uuid.uuid4().hex
    if rank:
        store.set(f"harness/asks/{rank}", name)
        name = store.get(f"harness/answer/{name}").decode()
        store.add(f"{name}/taken", 1)
    else:
        while store.add(f"{name}/taken", 0) < size - 1:
            for asked in store.multi_get([f"harness/asks/{other}" for other in range(1, size)]):
                store.set(f"harness/answer/{asked.decode()}", name)
            time.sleep(0.02)
    return dist.PrefixStore(name, store)  # type: ignore[attr-defined]
