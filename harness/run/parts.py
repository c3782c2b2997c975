"""The one assembly: from a plan to the objects that a run is made of."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from harness.config.instantiate import blamed_on
from harness.config.plan import Plan
from harness.engine.hook import Hook, listeners
from harness.engine.layout import follow_parameters, place
from harness.engine.loop import Engine
from harness.engine.randomness import reseed
from harness.engine.world import World, joined
from harness.errors import within
from harness.run.checks import check_hooks, check_optimizer, check_targets
from harness.run.preflight import preflight
from harness.run.saved import init_from
from harness.schedules import Plateau
from harness.store.schema import DataInfo, State
from harness.system.signals import StopRequest


class Parts:
    """The data, task and model, on their device. That is enough to score: `engine` adds more."""

    def __init__(
        self, plan: Plan, world: World, scratch: Path | None, trained_on: DataInfo | None
    ) -> None:
        self.plan, self.world = plan, world
        self.task, source = plan.task(), plan.source
        with blamed_on("data"):
            self.feed = source.load(plan.seed, world.device, scratch)
        check_targets(self.task, self.feed.info)
        reseed(plan.seed, "model", device=world.device)
        self.model = plan.model(trained_on or self.feed.info)
        place(self.model, self.feed, world.device)

    def engine(
        self, folder: Path, save: Callable[[], None], stop: StopRequest, **first: Hook | None
    ) -> Engine:
        """The scheduler's hook comes before `first`, and those before the plan's own.

        None in `first` leaves out the plan's hook of that name.
        """
        plan, scheduler = self.plan, self.plan.scheduler()
        optimizer = plan.optimizer(self.model)
        check_optimizer(optimizer, self.model)
        follow_parameters(optimizer)
        with within("scheduler"):
            scheduler.attach(optimizer)
        built_in = {"scheduler": scheduler, **{n: h for n, h in first.items() if h is not None}}
        own = {n: h for n, h in plan.hooks().items() if first.get(n, h) is not None}
        check_hooks(own, taken=built_in)
        self.hooks = hooks = built_in | own
        return Engine(
            model=self.model,
            optimizer=optimizer,
            task=self.task,
            feed=self.feed,
            hooks=hooks,
            listeners=listeners(hooks.values(), self.world.rank),
            trainer=plan.trainer,
            timetable=plan.timetable,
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
        watched = {"trainer.monitor": engine.monitor.metric}
        if isinstance(self.plan.schedule, Plateau):
            watched["scheduler.monitor"] = self.plan.schedule.watched.metric
        preflight(engine, watched)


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
