"""The one assembly: from a plan to the objects that a run is made of."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness.config.instantiate import blamed_on
from harness.config.plan import Plan
from harness.engine.groups import Groups
from harness.engine.hook import Hook, listeners
from harness.engine.layout import follow_parameters, place
from harness.engine.learner import Learner
from harness.engine.loop import Engine
from harness.engine.losses import named_losses
from harness.engine.protocols import Adjusting, Portion
from harness.engine.randomness import reseed
from harness.engine.update import autocast
from harness.engine.world import World, joined
from harness.errors import within
from harness.optim import Muon
from harness.run.checks import check_hooks, check_optimizer, check_targets
from harness.run.modes import start_training
from harness.run.preflight import materialize, preflight, trial
from harness.run.saved import init_from
from harness.store.schema import DataInfo, State
from harness.system.signals import StopRequest


class Parts:
    """The data, task and model, on their device. That is enough to score: `engine` adds more."""

    def __init__(
        self, plan: Plan, world: World, scratch: Path | None, trained_on: DataInfo | None
    ) -> None:
        self.plan, self.world = plan, world
        reseed(plan.seed, "task", device=world.device)
        self.task, source = plan.task(), plan.source
        with blamed_on("data"):
            self.feed = source.load(plan.seed, world.device, scratch)
        check_targets(self.task, self.feed.info)
        self._sample = self.sample(plan.trainer.micro_batch_size or 8)[0]
        reseed(plan.seed, "model", device=world.device)
        self.model = plan.model(trained_on or self.feed.info)
        place(self.model, self.feed, world.device)
        self.learner = Learner(self.model, self.task, world.device)
        materialize(self.learner, self._sample_loss)
        if isinstance(self.task, Adjusting):
            with trial(self.learner), autocast(plan.trainer, world.device):
                self.task.adjust_to_model(self.model, self._sample)

    def sample(self, most: int) -> tuple[Any, int]:
        """The first few validation examples as a batch, and their number, alike on all ranks."""
        with closing(self.feed.evaluate("val", Portion(micro_batch_size=most))) as batches:
            return next(batches)

    def engine(
        self, folder: Path, save: Callable[[], None], stop: StopRequest, **first: Hook | None
    ) -> Engine:
        """The scheduler's hook comes before `first`, and those before the plan's own.

        None in `first` leaves out the plan's hook of that name.
        """
        plan, monitor = self.plan, self.plan.monitor(self.task)
        self.scheduler = plan.scheduler().watching(monitor, self.task.monitor)
        with self.learner.task_undisturbed(wholly=True):
            self.kept_in_eval = start_training(self.model, self._sample_loss)
        optimizer, homes = plan.optimizer(self.learner)
        check_optimizer(optimizer, self.model, plan.trainer)
        follow_parameters(optimizer)
        if isinstance(optimizer, Muon):
            optimizer.split_by_type(self.model)
        with within("scheduler"):
            self.scheduler.attach(optimizer)
        self.groups = Groups(optimizer, self.learner, homes)
        built_in = {
            "scheduler": self.scheduler,
            **{n: h for n, h in first.items() if h is not None},
        }
        own = {n: h for n, h in plan.hooks().items() if first.get(n, h) is not None}
        check_hooks(own, taken=built_in)
        self.hooks = built_in | own
        return Engine(
            groups=self.groups,
            feed=self.feed,
            hooks=self.hooks,
            listeners=listeners(self.hooks, self.world.rank),
            trainer=plan.trainer,
            timetable=plan.timetable,
            monitor=monitor,
            seed=plan.seed,
            world=self.world,
            folder=folder,
            save=save,
            stop=stop,
        )

    def start(self, engine: Engine, state: State | None = None) -> None:
        """Give the engine its saved state or first weights, and try it on a batch."""
        if state:
            engine.load_state(state)
        elif weights := self.plan.config.get("init_from"):
            init_from(weights, self.model)
        if self.world.size > 1:  # a script may have drawn other weights on each rank
            self.world.match_first(self.groups.parameters)
        watched = {"trainer.monitor": engine.monitor.metric}
        if plateau := self.scheduler.plateau:
            watched["scheduler.monitor"] = plateau.watched.metric
        # With no gradients kept, four examples take less memory than one does in training.
        few = self.sample(min(8, max(4, self.plan.trainer.micro_batch_size or 8)))
        preflight(engine, watched, self.hooks.values(), *few)

    def _sample_loss(self) -> Tensor:
        with autocast(self.plan.trainer, self.world.device):
            return named_losses(self.task.loss(self.model, self._sample))["loss"]


@contextmanager
def assembled(
    plan: Plan, slot: int = 0, scratch: Path | None = None, trained_on: DataInfo | None = None
) -> Iterator[Parts]:
    """Join the ranks and build the parts. `trained_on` shapes the model in place of the data."""
    threads = torch.get_num_threads()
    torch.set_num_threads(plan.trainer.threads or threads)
    try:
        with joined(plan.trainer.device, slot) as world:
            yield Parts(plan, world, scratch, trained_on)
    finally:
        torch.set_num_threads(threads)
