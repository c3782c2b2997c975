"""`trainer.shard`: divide a model's weights among the ranks, with torch's FSDP2."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor

from harness.config.plan import Plan
from harness.engine.hook import Hook
from harness.engine.train_state import TrainState
from harness.engine.world import World
from harness.errors import FullKeyError, join_names
from harness.hooks import ScheduleFreeWeights, WeightAverage
from harness.models.pretrained import Pretrained
from harness.system.nested import map_nested

_BY_ELEMENT = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.RMSprop, optim.Adagrad, optim.Adadelta),
)


class Shards:
    """Each block is gathered for its own pass, and the rest of the model for the whole of one."""

    def __init__(self, model: nn.Module, world: World) -> None:
        _check_model(model)
        self.model, self.world = model, world
        self.mesh = init_device_mesh(world.device.type, (world.size,))
        self._whole: dict[Tensor, None] = {}
        self._last: tuple[Any, Any] = ((), {})
        self._is_uneven, self._alone = False, ""
        self._places: dict[Tensor, int] = {}
        self._reached: set[int] = set()
        for number, unit in enumerate([*_blocks(model), model], 1):
            unit.register_forward_hook(_without_views)
            # Without this the root would stay gathered after an evaluation.
            fully_shard(unit, mesh=self.mesh, reshard_after_forward=True)
            unit.register_forward_pre_hook(self._note_gathered)
            if unit is not model:
                unit.register_forward_pre_hook(partial(self._agree, number), prepend=True)
        model.register_forward_pre_hook(self._before_a_pass, prepend=True, with_kwargs=True)
        model.register_forward_hook(self._after_a_pass, always_call=True)

    def gathered(self) -> Iterable[Tensor]:
        return self._whole

    @contextmanager
    def keeping_step(self) -> Iterator[None]:
        """A rank that is done repeats its last pass, for as long as another announces one."""
        self._is_uneven = True
        try:
            yield
        finally:
            self._is_uneven = False
        while self.world.all_reduce_max(0)[0]:
            self.model(*self._last[0], **self._last[1])

    def check(
        self, train_state: TrainState, optimizer: optim.Optimizer, hooks: Mapping[str, Hook]
    ) -> None:
        for name, hook in hooks.items():
            if isinstance(hook, WeightAverage | ScheduleFreeWeights):
                refuse(f"hooks.{name}, which evaluates a copy of the model")
        if type(optimizer) not in _BY_ELEMENT:
            known = ", ".join(kind.__name__ for kind in _BY_ELEMENT)
            refuse(
                f"the optimizer {type(optimizer).__name__}. These work on shards: torch's {known}"
            )
        named = train_state.parameters().items()
        if own := [name for name, p in named if p.requires_grad and not isinstance(p, DTensor)]:
            refuse(
                f"a task that has parameters to train ({join_names(own)}). Move them into the model"
            )

    def guard(
        self, listeners: Mapping[str, dict[str, Callable[..., Any]]], hooks: Mapping[str, Hook]
    ) -> None:
        """A hook of rank 0 alone would wait for the others for ever, if it ran the model."""
        for methods in listeners.values():
            for name, method in methods.items():
                if hooks[name].reports_only or not hooks[name].every_rank:
                    methods[name] = partial(self._call_alone, name, method)

    def _call_alone(self, name: str, method: Callable[..., Any], *arguments: Any) -> Any:
        self._alone = name
        try:
            return method(*arguments)
        finally:
            self._alone = ""

    def _before_a_pass(self, model: nn.Module, arguments: Any, named: Any) -> None:
        if self._alone:
            refuse(f"hooks.{self._alone}, which calls the model on rank 0 alone")
        self._last = (arguments, named)
        if self._is_uneven:
            self.world.all_reduce_max(1)
        reached, self._reached = frozenset(self._reached), set()
        self._agree(hash(reached) % 2**62)

    def _agree(self, step: int, *_: object) -> None:
        """FSDP pairs the ranks' calls by their order alone, so it would mix up blocks or gradients
        of one size if the ranks took different paths."""
        highest, lowest = self.world.all_reduce_max(step, -step)
        if highest != -lowest:
            refuse(
                "a model whose ranks run or train different layers in one pass, as with LayerDrop "
                "or an expert that gets no tokens"
            )

    def _after_a_pass(self, model: nn.Module, arguments: Any, output: Any) -> None:
        """The trials before training go on after a pass that raised, which leaves it gathered."""
        if output is None and not self._alone:
            getattr(model, "reset_iter_state", lambda: None)()
            for unit in model.modules():
                if isinstance(unit, FSDPModule):
                    unit.reshard()
        elif not self._alone:
            self._agree(0)

    def _note_gathered(self, unit: nn.Module, arguments: Any) -> None:
        whole = [p for p in unit.parameters() if not isinstance(p, DTensor)]
        self._whole |= dict.fromkeys(whole)
        for parameter in whole:
            if parameter.requires_grad and parameter not in self._places:
                self._places[parameter] = len(self._places)
                parameter.register_post_accumulate_grad_hook(self._note_reached)

    def _note_reached(self, parameter: Tensor) -> None:
        self._reached.add(self._places[parameter])


def _without_views(unit: nn.Module, arguments: Any, output: Any) -> Any:
    """FSDP hooks a unit's output to gather its weights for the backward pass. If that output is a
    view, as a linear layer's often is, an in-place operation on it drops the hook."""
    return map_nested(
        output, Tensor.clone, lambda v: isinstance(v, Tensor) and v.requires_grad and v._is_view()
    )


def refuse(what: str) -> NoReturn:
    raise FullKeyError("trainer.shard", f"can't be used with {what}")


def check_plan_for_shards(plan: Plan, option: Pretrained | None) -> None:
    if plan.given:
        refuse("harness.fit, whose optimizer is built before the model is sharded. Use a config")
    if plan.trainer.precision == "fp16":
        refuse("trainer.precision=fp16. Use bf16")
    if plan.trainer.compile:
        refuse("trainer.compile")
    if option and option.stores_frozen_once:
        refuse("model.lora")


def _check_model(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            refuse(f"the lazy parameter {name}. Give its layer a size")
        if not parameter.ndim:
            refuse(
                f"the parameter {name}, which has no dimension to divide. Give it the shape (1,)"
            )
    for name, module in model.named_modules():
        if getattr(module, "sparse", False) is True or getattr(module, "max_norm", None):
            refuse(f"the embedding {name}, which is sparse or has a max_norm")
    if isinstance(model, torch.jit.ScriptModule) or hasattr(model, "_orig_mod"):
        refuse("a model that is compiled already")


def _blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost members of its lists that have layers of their own, and share no weight."""
    uses = Counter(p for _, p in model.named_parameters(remove_duplicate=False))
    tied = {parameter for parameter, count in uses.items() if count > 1}

    def within(module: nn.Module) -> Iterator[nn.Module]:
        is_list = isinstance(module, nn.ModuleList | nn.Sequential)
        for child in module.children():
            own = set(child.parameters())
            is_layered = [*child.children()] and not isinstance(
                child, nn.ModuleList | nn.ModuleDict
            )
            if is_list and is_layered and own and own.isdisjoint(tied):
                yield child
            else:
                yield from within(child)

    return list(within(model))
