"""Check that all ranks take the same path through a sharded model.

FSDP pairs the ranks' collectives by their order alone. If the ranks took different paths, it would
mix up blocks or gradients of the same size, or wait for ever.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch.distributed.fsdp import FSDPModule

from harness.engine.world import World
from harness.errors import FullKeyError

_END = -1
"""The last place on every path. The others are the blocks' indices."""
_HASH_RANGE = 2**62
"""A hash and its negative must both fit a 64-bit integer."""


def cannot_shard(what: str) -> FullKeyError:
    """Return the error that refuses `trainer.shard` together with `what`."""
    return FullKeyError("trainer.shard", f"can't be used with {what}")


class PathCheck:
    """Compares the ranks' paths once a pass, for as long as the model keeps to its first path.

    The first pass, and each pass of a model whose path has ever changed, is compared at each block.
    """

    def __init__(self, blocks: Sequence[FSDPModule], world: World) -> None:
        self._blocks = blocks
        self._world = world
        self._usual_paths: dict[bool, list[int] | None] = {}
        """The path in train mode and that in eval mode, or None for one that varies."""
        self._is_training = False
        self._path: list[int] | None = None
        """The places that the current pass has reached, or None between passes."""
        self._evidence = 0

    def begin_pass(self, is_training: bool, evidence: int) -> None:
        """Start a forward pass. `evidence` is a further number that the ranks must agree on."""
        self._is_training = is_training
        self._path = []
        self._evidence = evidence

    def reach(self, place: int) -> None:
        """Call this before the block with that index is gathered. It may refuse the model."""
        if self._path is None:  # the block was called by itself
            self._compare(place)
            return

        position = len(self._path)
        self._path.append(place)
        usual_path = self._usual_paths.get(self._is_training)
        if usual_path and usual_path[position] != place:
            # The other ranks may be on the usual path, where they need this rank's shards.
            self._gather_in_vain(usual_path[position:-1])
            self._usual_paths[self._is_training] = None
        elif usual_path and place != _END:
            return
        self._compare(position, place, self._evidence)

    def end_pass(self) -> None:
        """End a forward pass, and refuse the model unless every rank has made the same one."""
        path = self._path
        try:
            self.reach(_END)
        finally:
            self.abandon_pass()
        self._usual_paths.setdefault(self._is_training, path)

    def abandon_pass(self) -> None:
        """Forget a pass that raised."""
        self._path = None

    def _gather_in_vain(self, indices: Sequence[int]) -> None:
        for index in indices:
            self._blocks[index].unshard()
            self._blocks[index].reshard()

    def _compare(self, *numbers: int) -> None:
        digest = hash(numbers) % _HASH_RANGE
        highest, negated_lowest = self._world.all_reduce_max(digest, -digest)
        if highest != -negated_lowest:
            raise cannot_shard(
                "a model whose ranks run or train different layers in one pass, as with LayerDrop "
                "or an expert that gets no tokens"
            )
