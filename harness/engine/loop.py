"""The training loop."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from harness.engine.evaluate import all_finite, score
from harness.engine.feed import BatchSplit, Feed, Stateful, Update, validation_sets
from harness.engine.groups import Groups
from harness.engine.randomness import reseed
from harness.engine.records import average_parts, hold_values, make_plain, plain_metrics
from harness.engine.trainer import Intervals, Trainer
from harness.engine.update import Updater
from harness.engine.veto import Veto
from harness.engine.world import World
from harness.errors import RunError
from harness.monitor import Monitor
from harness.store.schema import Config, Cost, Evaluations, State
from harness.system.signals import StopRequest

_LOG_SECONDS = 0.25


class Diverged(RunError):
    """The loss or the weights stopped being finite."""


@dataclass(kw_only=True, eq=False)
class Engine:
    """Runs updates and tells hooks about them. `step`, the updates completed, is the only clock."""

    groups: Groups
    feed: Feed
    hooks: Mapping[str, Stateful]
    listeners: Mapping[str, Mapping[str, Callable[..., Any]]]
    """The hooks' methods that this rank calls, by event and hook."""
    trainer: Trainer
    intervals: Intervals
    monitor: Monitor
    seed: int
    world: World
    folder: Path
    config: Config
    save: Callable[[], None]
    stop: StopRequest

    def __post_init__(self) -> None:
        self.train_state, self.optimizer = self.groups.train_state, self.groups.optimizer
        self.model, self.task, self.clock = (
            self.train_state.model,
            self.train_state.task,
            self.intervals.clock,
        )
        micro, is_sharded = self.trainer.micro_batch_size, bool(self.train_state.shards)
        self.batch_split = BatchSplit(self.world.rank, self.world.size, micro, is_sharded)
        veto = Veto(self.train_state, self.world, partial(self._emit, "on_gradients"))
        is_heard = self.world.all_reduce_max(len(self.listeners["on_gradients"]))[0]
        self.updater = Updater(self.groups, self.trainer, self.world, veto if is_heard else None)
        self.groups.on_new_group = partial(self._emit, "after_new_groups")
        self.train_state.set_step(0)
        self.step, self.evaluations, self.cost = 0, Evaluations(), Cost()
        self.record: dict[str, Any] = {}
        self.signal = 0
        """The signal that every rank has agreed to stop for."""
        self._position: Callable[[], Any] | None = None
        self._pending: list[dict[str, Any]] = []
        self._evaluated: tuple[int, nn.Module] | None = None
        self._started_hooks: set[str] = set()

    def fit(self, until: int) -> None:
        """Train until that many updates are complete, a hook ends the run or a signal arrives."""
        with self._fitting() as updates:
            while self.step < until and not (self.evaluations.stopped_early or self.signal):
                pieces, self._position = next(updates)
                reseed(self.seed, self.step, self.world.rank, device=self.world.device)
                self.record = {"step": self.step, "epoch": self.clock.epoch(self.step)}
                if self.clock.starts_epoch(self.step):
                    self._emit("on_epoch_start")
                self._emit("on_step_start")
                self.updater(pieces, self.record)
                self._count_update()
                self._emit("on_step_end")
                if self.clock.starts_epoch(self.step):
                    self._emit("on_epoch_end")
                overdue = self._keep_time()
                improved = False
                if self.finished or self.intervals.evaluates(self.step):
                    improved = self._evaluate()
                pausing = self.signal or self.step == self.intervals.stop_at
                scheduled = overdue or self.intervals.saves(self.step)
                if self.finished or pausing or improved or scheduled:
                    self.check_and_save()

    @property
    def finished(self) -> bool:
        return self.step >= self.clock.total or self.evaluations.stopped_early

    def stop_early(self) -> None:
        """End the run after this update, as finished. Every rank must call it alike."""
        self.evaluations.stopped_early = True

    def gradient_norm(self) -> Tensor:
        """The l2 norm of the whole gradient, which is the same on every rank."""
        return self.updater.gradient_norm()

    def skip_update(self) -> None:
        """In `on_gradients`: keep the weights, buffers and optimizer state. The clock goes on."""
        if not (self.updater.veto and self.updater.veto.cast()):
            raise RunError("engine.skip_update() can be called only in a hook's on_gradients")

    def check_and_save(self) -> None:
        self._check()
        self.save()
        self._saved_at = time.perf_counter()

    def score(self, split: str) -> dict[str, float]:
        model = self.evaluated_model()
        reseed(self.seed, split, device=self.world.device)
        with closing(self.feed.evaluate(split, self.batch_split)) as batches:
            means = score(self.train_state, model, batches, self.trainer, self.world)
        return {f"{split}_{name}": value for name, value in means.items()}

    def validate(self) -> dict[str, float]:
        """The metrics of every validation set. No hook hears of them, and nothing is logged."""
        scored = map(self.score, validation_sets(self.feed))
        return {name: value for own in scored for name, value in own.items()}

    def evaluated_model(self) -> nn.Module:
        """The model that metrics describe: the trained one, unless a hook swaps in another."""
        if self._evaluated is None or self._evaluated[0] != self.step:
            model = self.model
            for swap in self.listeners["model_to_evaluate"].values():
                model = swap(self, model)
            self._evaluated = (self.step, model)
        return self._evaluated[1]

    def state(self) -> State:
        evaluated = self.evaluated_model()
        return State(
            step=self.step,
            lr=self.record.get("lr"),
            model=self.model.state_dict(),
            evaluated_model=None if evaluated is self.model else evaluated.state_dict(),
            optimizer=self.optimizer.state_dict(),
            groups=self.groups.members(),
            scaler=self.updater.scaler.state_dict(),
            skipped_steps=self.updater.skipped,
            hooks={name: own for name, hook in self.hooks.items() if (own := hook.state_dict())},
            rng={"seed": self.seed},
            data_position=self._position() if self._position else None,
            progress=self.evaluations,
            cost=self.cost,
            flags=self.train_state.flags(),
            task=self.train_state.task_state(),
            tuned=self.groups.tuned(),
            started_hooks=sorted(self._started_hooks),
        )

    def load_state(self, state: State) -> None:
        if state.flags:  # first, since a change of mode may rewrite weights
            self.train_state.set_flags(state.flags)
        self.model.load_state_dict(state.model)
        self.train_state.load_task_state(state.task, self.world.rank)
        self.train_state.set_step(state.step)
        self.updater.load_state(state)
        for name, hook in self.hooks.items():
            if name in state.hooks:
                hook.load_state_dict(state.hooks[name])
        position = state.data_position
        self.step, self._position = state.step, lambda: position
        self.evaluations, self.cost, self.record = state.progress, state.cost, {"lr": state.lr}
        self._evaluated, self._started_hooks = None, set(state.started_hooks)

    @contextmanager
    def _fitting(self) -> Iterator[Iterator[Update]]:
        self._logged_at = self._saved_at = time.perf_counter()
        self._started_at = self._saved_at - self.cost.elapsed
        with ExitStack() as ending:
            for name in self.hooks:
                self._start(name)
                if end := self.listeners["on_fit_end"].get(name):
                    ending.callback(end, self)
            position = self._position() if self._position else None
            updates = self.feed.train(
                self.step, position, self.batch_split, self.clock.batch_schedule
            )
            try:
                yield ending.enter_context(closing(updates))
            except Exception:
                if self.world.size == 1:  # NaN weights make some models raise: name the true cause
                    self._log()
                raise
            self._log()
            position = self._position() if self._position else None
            self._position = lambda: position

    def _start(self, name: str) -> None:
        """What a hook freezes or adds as it starts, it does once, however often resumed."""
        if start := self.listeners["on_fit_start"].get(name):
            flags = self.train_state.flags() if name in self._started_hooks else None
            with self.groups.ignoring_repeats():
                start(self)
            if flags:
                self.train_state.set_flags(flags)
            if getattr(self.hooks[name], "every_rank", True):  # the others only report
                self._started_hooks.add(name)

    def _emit(self, event: str, *details: object) -> None:
        for listener in self.listeners[event].values():
            listener(self, *details)
            hold_values(self.record)

    def _count_update(self) -> None:
        self.step += 1
        self.cost.computed_steps += 1
        self.train_state.set_step(self.step)
        self.record["elapsed"] = self.cost.elapsed = time.perf_counter() - self._started_at
        self._pending.append(self.record)

    def _keep_time(self) -> bool:
        """Agree with the other ranks on signals and timers. Returns whether a save is overdue."""
        now, minutes = time.perf_counter(), self.trainer.checkpoint_minutes or math.inf
        self.signal, log, save = self.world.all_reduce_max(
            self.stop.number,
            now - self._logged_at > _LOG_SECONDS,
            now - self._saved_at > 60 * minutes,
        )
        if log:
            self._log()
        return bool(save)

    def _log(self) -> None:
        """Fetch the pending records from the device, all in one go."""
        records, self._pending, self._logged_at = self._pending, [], time.perf_counter()
        if not records:
            return
        make_plain(records, self.world.device)
        if self.world.size > 1:
            average_parts(records, self.updater.parts, self.world)
        for i, record in enumerate(records):
            if not (math.isfinite(record["loss"]) or (self.updater.veto and record.get("skipped"))):
                self._emit("on_log", records[: i + 1])
                self.cost.computed_steps -= len(records) - i - 1
                self.step, self.record = record["step"] + 1, record
                raise self._diverged(f"the loss is {record['loss']} at")
        self._emit("on_log", records)

    def _check(self) -> None:
        self._log()
        self.groups.look_for_strays()
        if self.world.all_reduce_max(not all_finite(self.groups.parameters))[0]:
            raise self._diverged("the weights are not finite after")

    def _diverged(self, what: str) -> Diverged:
        return Diverged(
            f"{what} step {self.step - 1}, at rate {self.record.get('lr', math.nan):.4g}"
        )

    def _evaluate(self) -> bool:
        """Returns whether this is the best evaluation so far."""
        self._check()
        found, name = self.evaluations, self.monitor.metric
        found.metrics = self.validate()
        self._emit("on_eval_end", found.metrics)
        found.metrics = self.world.gather(plain_metrics(found.metrics))[0]
        value = self.monitor.among("trainer.monitor", found.metrics)
        improved = self.monitor.better(value, found.best["value"] if found.best else None)
        if improved:
            found.best = {"step": self.step, "metric": name, "value": value}
        self._emit("after_eval_end", found.metrics)
        return improved
