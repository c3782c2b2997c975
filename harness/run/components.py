"""The one assembly: from a plan to the objects that a run is made of."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from harness.checks.plan import check_hooks, check_optimizer, check_targets
from harness.config.plan import Plan
from harness.distributed.ranks import init_distributed
from harness.engine.attributes import Attributes
from harness.engine.feed import BatchSplit, Feed
from harness.engine.groups import Groups
from harness.engine.hook import Hook, listeners
from harness.engine.layout import follow_parameters, place
from harness.engine.loop import Engine
from harness.engine.losses import named_losses
from harness.engine.randomness import reseed
from harness.engine.task import Adjusting, Task
from harness.engine.train_state import TrainState
from harness.engine.update import autocast
from harness.engine.world import World
from harness.errors import as_input_error, prefix_keys
from harness.models.pretrained import Pretrained
from harness.optim import Muon
from harness.run.devices import torch_settings, warn_of_idle_settings
from harness.run.modes import start_training
from harness.run.preflight import materialize, preflight, trial
from harness.run.saved import init_from
from harness.store.schema import DataInfo, State
from harness.system.process import hand_memory_back
from harness.system.signals import StopRequest
from harness.system.tensors import to_device

if TYPE_CHECKING:
    from harness.distributed.fsdp import Shards

log = logging.getLogger(__name__)

_PROBES = 16


class Components:
    """The data, task and model, on their device. That is enough to score: `engine` adds more."""

    def __init__(
        self,
        plan: Plan,
        world: World,
        scratch: Path | None,
        trained_on: DataInfo | None,
        kept: Path | None,
        weights: Callable[[nn.Module], None] | None,
    ) -> None:
        self.plan, self.world = plan, world
        reseed(plan.seed, "task", device=world.device)
        self.task = plan.task()
        self.pretrained = plan.pretrained(kept)
        self.feed = load_data(plan, self.pretrained, world.device, scratch, self.task)
        if shape := plan.parent.get("shape"):  # a branch's model is built as its parent's was
            own: Any = {key: tuple(v) if isinstance(v, list) else v for key, v in shape.items()}
            self.feed.info = replace(self.feed.info, **own)
        check_targets(self.task, self.feed.info)
        if isinstance(self.task, Adjusting):
            with prefix_keys("task"):
                self.task.adjust_to_data(
                    trained_on or self.feed.info, lambda t: to_device(t, world.device)
                )
        self._sample = self.sample(plan.trainer.micro_batch_size or 8)[0]
        # With no gradients kept, four examples take less memory than one does in training.
        self._few = min(8, max(4, plan.trainer.micro_batch_size or 8))
        if is_sharded := plan.trainer.shard and world.size > 1:
            hand_memory_back()
        reseed(plan.seed, "model", device=world.device)
        self.model = plan.model(trained_on or self.feed.info, self.pretrained)
        self.shards: Shards | None = None
        if is_sharded:
            self._shard(weights)
        else:
            place(self.model, self.feed, world.device)
        self.train_state = TrainState(self.model, self.task, world.device)
        self.train_state.shards = self.shards
        materialize(self.train_state, self._sample_loss)
        if isinstance(self.task, Adjusting):
            with (
                trial(self.train_state),
                autocast(plan.trainer, world.device),
                closing(self._samples()) as batches,
            ):
                self.task.adjust_to_model(self.model, batches)
        self.train_state.numbers = Attributes(self.model)  # lazy layers now have their sizes
        if weights and not self.shards:
            weights(self.model)

    def sample(self, most: int) -> tuple[Any, int]:
        """The first few validation examples as a batch, and their number, alike on all ranks."""
        with closing(self.feed.evaluate("val", BatchSplit(micro_batch_size=most))) as batches:
            return next(batches)

    def formerly(self, state: State) -> tuple[str, str] | None:
        """How the run that saved `state` read this data, if that was another way."""
        changes = {
            "compositing": "transparent images lost their transparency, and now lie on a white background",
            "validation_aliases": "the .npz file's validation set was passed over for its name, and is now used",
        }
        for step, compute in self.feed.fingerprints_without.items():
            if state.flags is None and (fingerprint := compute()):
                return fingerprint, changes[step]
        return None

    def training_samples(self) -> list[tuple[Any, int]]:
        """The first update's examples, a few at a time. None of a stream, which may not rewind."""
        if not (size := min(self.feed.sizes.get("train", 0), self.plan.source.batch_size)):
            return []
        with closing(self.feed.train(0, None, BatchSplit(micro_batch_size=self._few))) as updates:
            return [(batch, round(share * size)) for batch, share in next(updates).micro_batches]

    def _samples(self) -> Generator[Any, None, None]:
        yield from (batch for batch, _ in self.training_samples()[:_PROBES])
        with closing(self.feed.evaluate("val", BatchSplit(micro_batch_size=self._few))) as batches:
            yield from (batch for batch, _ in islice(batches, _PROBES))

    def engine(
        self, folder: Path, save: Callable[[], None], stop: StopRequest, **first: Hook | None
    ) -> Engine:
        """The scheduler's hook comes before `first`, and those before the plan's own.

        None in `first` leaves out the plan's hook of that name.
        """
        plan, monitor = self.plan, self.plan.monitor(self.task)
        self.scheduler = plan.scheduler().watching(monitor, self.task.monitor)
        with self.train_state.task_undisturbed(wholly=True):
            self.kept_in_eval = start_training(self.model, self._sample_loss)
        optimizer, homes = plan.optimizer(self.train_state)
        check_optimizer(optimizer, self.model, plan.trainer)
        follow_parameters(optimizer)
        if isinstance(optimizer, Muon):
            optimizer.split_by_type(self.model)
        with prefix_keys("scheduler"):
            self.scheduler.attach(optimizer)
        self.groups = Groups(optimizer, self.train_state, homes)
        built_in = {
            "scheduler": self.scheduler,
            **{n: h for n, h in first.items() if h is not None},
        }
        own = {n: h for n, h in plan.hooks().items() if first.get(n, h) is not None}
        check_hooks(own, taken=built_in)
        self.hooks = built_in | own
        heard = listeners(self.hooks, self.world.rank)
        if self.shards:
            self.shards.check(self.train_state, optimizer, self.hooks)
            self.shards.guard(heard, self.hooks)
        return Engine(
            groups=self.groups,
            feed=self.feed,
            hooks=self.hooks,
            listeners=heard,
            trainer=plan.trainer,
            intervals=plan.intervals,
            monitor=monitor,
            seed=plan.seed,
            world=self.world,
            folder=folder,
            config=plan.config,
            save=save,
            stop=stop,
        )

    def start(self, engine: Engine, state: State | None = None) -> None:
        """Give the engine its saved state, and try it on a batch."""
        if state:
            engine.load_state(state)
        # A script may have drawn other weights on each rank.
        if self.world.size > 1 and not self.shards:
            self.world.broadcast(self.groups.parameters)
        watched = {"trainer.monitor": engine.monitor.metric}
        if plateau := self.scheduler.plateau:
            watched["scheduler.monitor"] = plateau.watched.metric
        is_cut = self.plan.trainer.micro_batch_size or self.world.size > 1
        trained = self.training_samples()[:2] if is_cut else []
        preflight(engine, watched, self.hooks.values(), self.sample(self._few), trained)
        if plateau and self.scheduler.guessed:
            log.warning("scheduler.mode is null, so a lower %s counts as better", plateau.monitor)

    def _shard(self, weights: Callable[[nn.Module], None] | None) -> None:
        """The model is on the CPU, and only this rank's part of it goes to the device."""
        from harness.distributed.fsdp import Shards, check_plan_for_shards

        check_plan_for_shards(self.plan, self.pretrained)
        if weights:
            weights(self.model)
        self.shards = Shards(self.model, self.world)

    def _sample_loss(self) -> Tensor:
        with autocast(self.plan.trainer, self.world.device):
            try:
                return named_losses(self.task.loss(self.model, self._sample))["loss"]
            except Exception:  # it may need train mode, or a training batch
                if not (trained := self.training_samples()):
                    raise
            self.model.train()
            return named_losses(self.task.loss(self.model, trained[0][0]))["loss"]


def load_data(
    plan: Plan,
    option: Pretrained | None,
    device: torch.device,
    scratch: Path | None,
    task: Task | None = None,
) -> Feed:
    """The data, with the task's and a pretrained model's values for the keys that are null."""
    source, offered = plan.source, {"task_targets": (task or plan.task()).targets}
    offered["model_classes"] = (plan.parent.get("shape") or {}).get("num_classes")
    if option:
        with as_input_error("model"):
            offered |= option.data_defaults()
    if unset := {k: v for k, v in offered.items() if getattr(source, k, 0) is None}:
        source = copy.copy(source)  # with whatever it has listed so far
        vars(source).update(unset)
    with as_input_error("data"):
        return source.load(plan.seed, device, scratch)


@contextmanager
def build_components(
    plan: Plan,
    slot: int = 0,
    scratch: Path | None = None,
    trained_on: DataInfo | None = None,
    kept: Path | None = None,
    weights: Callable[[nn.Module], None] | None = None,
) -> Iterator[Components]:
    """Join the ranks and build the parts. `trained_on` shapes the model in place of the data.

    `kept` is the `base/` folder of the run whose state will be loaded. Without it, the first
    weights are those of `init_from`. `weights` loads others.
    """
    if not kept and (source := plan.config.get("init_from")):
        weights = partial(init_from, source)
    with torch_settings(plan.trainer), init_distributed(plan.trainer.device, slot) as world:
        warn_of_idle_settings(plan.trainer, world.device, world.size)
        yield Components(plan, world, scratch, trained_on, kept, weights)
