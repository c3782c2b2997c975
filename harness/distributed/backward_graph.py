"""Find out whether a backward pass gives just the gradients that its graph shows.

DDP sends a parameter's gradient when the graph says that it is complete. A reentrant pass, which
starts another backward pass from within, adds to gradients that have been sent by then. So does
code that writes to a `.grad` itself.

A pass must also make no collectives of its own, as SyncBatchNorm's does. One rank may send its
gradients during a pass and another after it, and their collectives would then be out of order.
"""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from harness.system.copy_on_write import is_marked, mark, unmark

log = logging.getLogger(__name__)

_REENTRANT_CHECKPOINT = "CheckpointFunctionBackward"


class BackwardGraph:
    """The kinds of operation in a loss's graph, and the tensors that get gradients from it."""

    def __init__(self, loss: Tensor) -> None:
        nodes: set[Any] = {loss.grad_fn, None}
        to_visit = [loss.grad_fn] if loss.grad_fn else []
        while to_visit:
            for node, _ in to_visit.pop().next_functions:
                if node is not None and node not in nodes:
                    nodes.add(node)
                    to_visit.append(node)

        self.operations: set[str] = set()
        self.leaves: dict[Any, Tensor] = {}
        """For each node that accumulates a gradient, the tensor whose gradient that is."""
        for node in nodes:
            operation = type(node).__name__
            self.operations.add(operation)
            if operation == "AccumulateGrad":
                self.leaves[node] = node.variable


class BackwardWatch:
    """Watches the first backward pass through each kind of operation, and trusts later ones."""

    def __init__(self) -> None:
        self.forbids_overlap = False
        """Whether some pass has shown that gradients must be sent only after the pass."""
        self._trusted_operations: set[str] = set()

    def trusts(self, graph: BackwardGraph) -> bool:
        """Return whether every operation in the graph has been watched, and did nothing unusual."""
        return bool(self._trusted_operations) and graph.operations <= self._trusted_operations

    def forget_graphs(self) -> None:
        """Watch the next pass, whatever is in its graph."""
        self._trusted_operations.clear()

    def backward(self, loss: Tensor, graph: BackwardGraph, parameters: Sequence[Tensor]) -> None:
        """Make a backward pass, and compare what it does with its graph."""
        collectives_before = _collectives_so_far()
        follows_graph = _backward_follows_graph(loss, graph, parameters)
        # A checkpoint that has no parameters inside is no guide to the next one.
        if not follows_graph or _REENTRANT_CHECKPOINT in graph.operations:
            self._forbid_overlap(
                "is reentrant, as under checkpoint(use_reentrant=True), or writes to a .grad"
            )
        elif _collectives_so_far() != collectives_before:
            self._forbid_overlap("has messages of its own, as under SyncBatchNorm")
        else:
            self._trusted_operations |= graph.operations

    def _forbid_overlap(self, reason: str) -> None:
        self.forbids_overlap = True
        log.info(
            "gradients are exchanged after the backward pass, and not during it, since that "
            "pass %s",
            reason,
        )


class _GradientSeal:
    """Shows whether a parameter's gradient has been replaced or written to since it was sealed.

    The version counter misses a write through `.data`, which takes the mark off the storage.
    """

    def __init__(self, parameter: Tensor) -> None:
        self._parameter = parameter
        gradient = parameter.grad
        if gradient is not None and _is_part_of_its_storage(gradient):
            # Its neighbours, as after a `cat` of weights, would share its counter and its mark.
            gradient = gradient.clone()
            parameter.grad = gradient
        if gradient is not None:
            mark(gradient)
        self._gradient = gradient
        self._evidence = self._read_evidence()

    def is_intact(self) -> bool:
        """Return whether the parameter has the same gradient, with no sign of a write."""
        return self._parameter.grad is self._gradient and self._read_evidence() == self._evidence

    def _read_evidence(self) -> tuple[int, bool] | None:
        if self._gradient is None:
            return None
        return self._gradient._version, is_marked(self._gradient)


def _backward_follows_graph(
    loss: Tensor, graph: BackwardGraph, parameters: Sequence[Tensor]
) -> bool:
    """Make a backward pass. Returns whether each gradient was complete when the graph said so."""
    seals = {parameter: _GradientSeal(parameter) for parameter in parameters}
    additions: Counter[Tensor] = Counter()

    def note_addition(parameter: Tensor) -> None:
        additions[parameter] += 1
        seals[parameter] = _GradientSeal(parameter)

    with ExitStack() as hooks:
        for parameter in parameters:
            if parameter.requires_grad:
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(note_addition))
        loss.backward()

    unforeseen_additions = additions - Counter(graph.leaves.values())
    are_intact = all(seal.is_intact() for seal in seals.values())
    for parameter in parameters:
        if parameter.grad is not None:
            unmark(parameter.grad)
    return are_intact and not unforeseen_additions


def _is_part_of_its_storage(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.nbytes < tensor.untyped_storage().nbytes()


def _collectives_so_far() -> int:
    """Return torch's count of the collectives in the process group that DDP uses."""
    group: Any = dist.group.WORLD
    return int(group._get_sequence_number_for_group())
