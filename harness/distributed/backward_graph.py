"""Find out whether a backward pass gives just the gradients that its graph shows.

DDP sends a parameter's gradient when the graph says that it is complete. A reentrant pass, which
starts another backward pass from within, adds to gradients that have been sent by then.
"""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor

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


class ReentryWatch:
    """Watches the first backward pass through each kind of operation, and trusts later ones."""

    def __init__(self) -> None:
        self.has_seen_reentry = False
        self._trusted_operations: set[str] = set()

    def trusts(self, graph: BackwardGraph) -> bool:
        """Return whether every operation in the graph has been watched, and did not re-enter."""
        return bool(self._trusted_operations) and graph.operations <= self._trusted_operations

    def forget_graphs(self) -> None:
        """Watch the next pass, whatever is in its graph."""
        self._trusted_operations.clear()

    def backward(self, loss: Tensor, graph: BackwardGraph, parameters: Sequence[Tensor]) -> None:
        """Make a backward pass, and compare the gradients that it gives with its graph."""
        earlier = {parameter: _gradient_version(parameter) for parameter in parameters}
        additions: Counter[Tensor] = Counter()

        def count(parameter: Tensor) -> None:
            additions[parameter] += 1

        with ExitStack() as hooks:
            for parameter in parameters:
                if parameter.requires_grad:
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(count))
            loss.backward()
        for parameter, (gradient, version) in earlier.items():
            new_gradient, new_version = _gradient_version(parameter)
            has_changed = new_gradient is not gradient or new_version != version
            if has_changed and parameter not in additions:  # an operation wrote to `.grad` itself
                count(parameter)

        unforeseen = additions - Counter(graph.leaves.values())
        # A checkpoint that has no parameters inside is no guide to the next one.
        if unforeseen or _REENTRANT_CHECKPOINT in graph.operations:
            self.has_seen_reentry = True
            log.info(
                "gradients are exchanged after the backward pass, and not during it, since that "
                "pass is reentrant, as under checkpoint(use_reentrant=True), or writes to a .grad"
            )
        else:
            self._trusted_operations |= graph.operations


def _gradient_version(parameter: Tensor) -> tuple[Tensor | None, int]:
    """Return a parameter's gradient, and torch's count of the writes to it."""
    gradient = parameter.grad
    if gradient is None:
        return None, 0
    return gradient, gradient._version
