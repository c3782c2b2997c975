"""Average the ranks' gradients with torch's DistributedDataParallel, during the backward pass."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence

from torch import Tensor

from harness.distributed.all_reduce import AllReduceExchange, agree_on_rescaled_rows
from harness.distributed.backward_graph import BackwardGraph, BackwardWatch
from harness.distributed.buckets import Buckets
from harness.engine.exchange import GradientExchange
from harness.engine.world import World

log = logging.getLogger(__name__)


def announce_no_ddp(reason: str) -> None:
    """Say that a run exchanges its gradients without DDP, and why."""
    log.info("gradients are exchanged after the backward pass, without DDP, since %s", reason)


class DDPExchange(GradientExchange):
    """Exchanges one optimizer's gradients through DDP, and keeps DDP in step with what is trained.

    The exchange overlaps the last micro-batch's backward pass whenever that is known to be safe.
    Otherwise the same buckets are sent once the pass is over. Both ways make the same collectives
    and give the same bits, so each rank chooses for itself.
    """

    def __init__(
        self, world: World, rescaled_tables: Sequence[Tensor], shares_memory: bool
    ) -> None:
        """With `shares_memory`, each `.grad` is a view of a bucket, which is used again."""
        self._world = world
        self._rescaled_tables = rescaled_tables
        self._shares_memory = shares_memory
        self._fallback = AllReduceExchange(world)
        self._watch = BackwardWatch()

        self._members: list[Tensor] = []
        """The parameters that the ranks have agreed to exchange."""
        self._has_sparse_members = False
        self._buckets: Buckets | None = None
        self._has_agreed_on_weights = False

        self._parameters: Sequence[Tensor] = ()
        self._wait_for_poll: Callable[[], tuple[int, ...]] | None = None
        self._is_exchanged = False

    def for_objective(self) -> DDPExchange:
        """Return a new exchange, since each optimizer needs buckets of its own."""
        return DDPExchange(self._world, self._rescaled_tables, self._shares_memory)

    def begin(self, parameters: Sequence[Tensor]) -> None:
        """Note the parameters, and drop buckets that a hook has made useless."""
        self._parameters = parameters
        self._wait_for_poll = None
        self._is_exchanged = False
        if self._buckets and not self._buckets.still_fit():
            self.release()

    def backward(self, loss: Tensor, is_last: bool) -> None:
        """Make a backward pass. Only the last one of an update sends anything."""
        if not is_last:
            loss.backward()
            return

        self._start_poll()
        if self._has_sparse_members or self._watch.forbids_overlap or not loss.requires_grad:
            loss.backward()
            return

        graph = BackwardGraph(loss)
        if not self._watch.trusts(graph):
            self._watch.backward(loss, graph, self._parameters)
        elif self._buckets and self._buckets.hear_all_of(graph):
            self._buckets.exchange_during_backward(loss)
            self._is_exchanged = True
        else:
            self.release()
            loss.backward()

    def finish(self, parameters: Sequence[Tensor]) -> None:
        """Leave the ranks' mean in each `.grad`. A parameter that no rank used still has none."""
        if self._wait_for_poll is None:  # an empty last micro-batch may have no backward pass
            self._start_poll()
        assert self._wait_for_poll is not None
        some_changed, some_unchanged = self._wait_for_poll()
        if not some_unchanged:
            self._agree_on_members()

        if self._has_sparse_members:
            self._fallback.finish(parameters)
        else:
            if not self._is_exchanged:
                self._exchange_members()
            if some_changed and some_unchanged:
                # The unchanged ranks went ahead with the old members, so the rest are sent apart.
                members = set(self._members)
                self._fallback.finish([p for p in parameters if p not in members])
        agree_on_rescaled_rows(self._rescaled_tables)
        if not self._has_agreed_on_weights:
            # A layer may set its weights from its first batch, as a flow's ActNorm does. Equal
            # gradients would never bring the ranks together again.
            self._world.broadcast(self._members)
            self._has_agreed_on_weights = True

    def release(self) -> None:
        """Free the buckets, and take DDP's hooks off the parameters."""
        self._buckets = None

    def _exchange_members(self) -> None:
        if self._buckets is None:
            self._buckets = Buckets(self._members, self._world.device, self._shares_memory)
        self._buckets.exchange_now()

    def _start_poll(self) -> None:
        """Tell the other ranks whether this one now trains other parameters than the members.

        The answer is needed only after the backward pass, so nobody waits for it.
        """
        trained = [parameter for parameter in self._parameters if _is_trained(parameter)]
        has_changed = not _are_identical(trained, self._members)
        if has_changed:
            self._watch.forget_graphs()  # so the coming pass sends nothing
        self._wait_for_poll = self._world.start_max(has_changed, not has_changed)

    def _agree_on_members(self) -> None:
        """Make a member of each parameter that any rank trains."""
        parameters = self._parameters
        is_sparse = any(p.grad is not None and p.grad.is_sparse for p in parameters)
        any_is_sparse, *trained = self._world.all_reduce_max(
            is_sparse, *map(_is_trained, parameters)
        )
        if any_is_sparse and not self._has_sparse_members:
            announce_no_ddp("some of them are sparse")
        self._has_sparse_members = bool(any_is_sparse)

        members = [p for p, is_trained in zip(parameters, trained, strict=True) if is_trained]
        if not _are_identical(members, self._members):
            self._members = members
            self.release()


def _is_trained(parameter: Tensor) -> bool:
    """A loss may freeze a parameter that has got a gradient from an earlier micro-batch."""
    return parameter.requires_grad or parameter.grad is not None


def _are_identical(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    return list(map(id, first)) == list(map(id, second))
