"""`trainer.shard`: divide a model's weights among the ranks, with torch's FSDP2."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from harness.distributed.gathered_weights import (
    WriteCheck,
    forward_gradient_hooks,
    gathered_parameters,
    keep_gradient_hooks,
)
from harness.distributed.mixed_precision import (
    BF16_POLICY,
    has_float32_weights,
    run_norms_in_float32,
)
from harness.distributed.paths import PathCheck, cannot_shard
from harness.distributed.world import DistributedWorld
from harness.engine.exchange import GradientExchange
from harness.system.nested import map_nested
from harness.system.tensors import local_shard


class ShardedExchange(GradientExchange):
    """Shards a model, in place. FSDP2 then exchanges the gradients during each backward pass.

    Each block's weights are gathered for its own part of a pass, and the rest of the model's for
    all of the pass. So every pass is a collective, which all ranks must make alike.
    """

    needs_equal_passes = True

    def __init__(self, model: nn.Module, world: DistributedWorld, gathers_in_bf16: bool) -> None:
        """The model is on the CPU, and only this rank's shards of it go to the device."""
        self.model = model
        self.world = world
        self.mesh = init_device_mesh(world.device.type, (world.size,))
        self._unsharded: dict[Tensor, None] = {}
        """The gathered parameters that FSDP has made so far, as an ordered set."""
        self._numbers: dict[Tensor, int] = {}
        """A number for each trainable one, which is the same on all ranks."""
        self._got_gradients: set[int] = set()
        """The numbers of those that got a gradient since the last forward pass."""
        self._last_inputs: tuple[Any, Any] = ((), {})
        self._passes_may_differ = False
        self._forbidden_for = ""
        self._is_in_backward = False
        self._gathers_in_bf16 = gathers_in_bf16 and has_float32_weights(model)
        self._pass_contexts = ExitStack()
        self._write_checks: list[WriteCheck] = []

        blocks = _find_blocks(model)
        self._path_check = PathCheck(cast(list[FSDPModule], blocks), world)
        with keep_gradient_hooks(model):
            for index, block in enumerate(blocks):
                self._shard(block)
                block.register_forward_pre_hook(partial(self._before_block, index), prepend=True)
            self._shard(model)
        if self._gathers_in_bf16:
            run_norms_in_float32(model)
        model.register_forward_pre_hook(self._before_pass, prepend=True, with_kwargs=True)
        model.register_forward_hook(self._after_pass, always_call=True)

    def backward(self, loss: Tensor, is_last: bool) -> None:
        """Make a backward pass, in which FSDP2 reduces each block's gradients to their shards."""
        for write_check in self._write_checks:
            write_check.refuse_if_written()
        self._is_in_backward = True
        try:
            loss.backward()
        finally:
            self._is_in_backward = False

    def gradient_receivers(self, parameters: Sequence[Tensor]) -> Iterable[Tensor]:
        """Return the gathered parameters, which get their gradients before those are reduced."""
        return self._unsharded

    def gradient_norm(self, gradients: Sequence[Tensor], order: int) -> Tensor:
        """Return the norm of the whole gradient, from the norm of each rank's shards."""
        zero = torch.zeros((), device=self.world.device)  # in case there are no gradients
        shards = [local_shard(gradient) for gradient in gradients]
        local_norm = nn.utils.get_total_norm([*shards, zero], order)
        return self.world.all_reduce_sum(local_norm.float() ** order) ** (1 / order)

    @contextmanager
    def unequal_passes(self) -> Iterator[None]:
        """Let the ranks make different numbers of forward passes, as they do in an evaluation.

        Inside, a rank announces each pass. One that is done repeats its last pass for as long as
        another announces one, since that other needs its shards.
        """
        self._passes_may_differ = True
        try:
            yield
        finally:
            self._passes_may_differ = False
        args, kwargs = self._last_inputs
        while self.world.any(False):
            self.model(*args, **kwargs)

    @contextmanager
    def forbid_passes(self, culprit: str) -> Iterator[None]:
        """Refuse any forward pass inside, and name `culprit` as what can't be used with shards."""
        self._forbidden_for = culprit
        try:
            yield
        finally:
            self._forbidden_for = ""

    def _shard(self, module: nn.Module) -> None:
        write_check = WriteCheck()
        self._write_checks.append(write_check)
        module.register_forward_hook(write_check.after_call)
        module.register_forward_hook(_clone_views)
        policy = BF16_POLICY if self._gathers_in_bf16 else MixedPrecisionPolicy()
        # Without `reshard_after_forward`, the root would stay gathered after an evaluation.
        fully_shard(module, mesh=self.mesh, reshard_after_forward=True, mp_policy=policy)
        sharded = dict(module.named_parameters())
        module.register_forward_pre_hook(partial(self._note_unsharded, sharded))
        module.register_forward_pre_hook(write_check.before_call)

    def _before_pass(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        if self._forbidden_for:
            raise cannot_shard(self._forbidden_for)
        if self._is_in_backward:  # activation checkpointing repeats a call that has been checked
            return
        self._last_inputs = (args, kwargs)
        if self._passes_may_differ:
            self.world.any(True)  # the announcement that `unequal_passes` waits for
        # The last backward pass must have reached the same parameters on every rank.
        self._path_check.begin_pass(model.training, evidence=hash(frozenset(self._got_gradients)))
        self._got_gradients = set()
        if self._gathers_in_bf16:  # a hook may call the model on float32 inputs, outside autocast
            device_type = self.world.device.type
            self._pass_contexts.enter_context(torch.autocast(device_type, torch.bfloat16))

    def _before_block(self, index: int, block: nn.Module, args: Any) -> None:
        if not self._is_in_backward:
            self._path_check.reach(index)

    def _after_pass(self, model: nn.Module, args: Any, output: Any) -> None:
        self._pass_contexts.close()
        if self._forbidden_for or self._is_in_backward:
            return
        if output is not None:
            self._path_check.end_pass()
            return
        # The pass raised, which leaves weights gathered. The trials before training go on after it.
        self._path_check.abandon_pass()
        if hasattr(model, "reset_iter_state"):  # only later versions of torch have it
            model.reset_iter_state()  # type: ignore[operator]
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def _note_unsharded(
        self, sharded: dict[str, nn.Parameter], module: nn.Module, args: Any
    ) -> None:
        for name, parameter in gathered_parameters(module).items():
            self._unsharded[parameter] = None
            if parameter.requires_grad and parameter not in self._numbers:
                self._numbers[parameter] = len(self._numbers)
                parameter.register_post_accumulate_grad_hook(self._note_gradient)
                if name in sharded:  # a hook may have added a layer since
                    forward_gradient_hooks(sharded[name], parameter)

    def _note_gradient(self, parameter: Tensor) -> None:
        self._got_gradients.add(self._numbers[parameter])


def _clone_views(module: nn.Module, args: Any, output: Any) -> Any:
    """Replace each view in a module's output by a copy.

    FSDP hooks the output, to gather the module's weights for the backward pass. If that output is
    a view, as a linear layer's often is, an in-place operation on it drops the hook.
    """

    def is_trained_view(value: Any) -> bool:
        return isinstance(value, Tensor) and value.requires_grad and value._is_view()

    return map_nested(output, Tensor.clone, is_trained_view)


def _find_blocks(model: nn.Module) -> list[nn.Module]:
    """Return the modules to shard one by one, such as the layers of a transformer."""
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    tied = {parameter for parameter, count in uses.items() if count > 1}
    return list(_blocks_within(model, tied))


def _blocks_within(module: nn.Module, tied: Collection[Tensor]) -> Iterator[nn.Module]:
    """Yield the outermost members of lists that have layers of their own and no tied weight."""
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    for child in module.children():
        parameters = set(child.parameters())
        has_layers = bool(list(child.children()))
        is_called = not isinstance(child, nn.ModuleList | nn.ModuleDict)
        if is_list and has_layers and is_called and parameters and parameters.isdisjoint(tied):
            yield child
        else:
            yield from _blocks_within(child, tied)
