"""The training loop."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from harness.engine import samples
from harness.engine.evaluated_model import EvaluatedModel
from harness.engine.evaluation import Evaluator
from harness.engine.exchange import GradientExchange
from harness.engine.feed import BatchSplit, Feed, Update, validation_sets
from harness.engine.hook import Hook, Listeners
from harness.engine.randomness import reseed
from harness.engine.records import (
    Record,
    average_losses,
    fetch_values,
    plain_metrics,
    snapshot_tensors,
)
from harness.engine.save_timer import SaveTimer
from harness.engine.skip_step import SkipStep
from harness.engine.step import Objective, Step
from harness.engine.task import set_engine_step
from harness.engine.train_state import TrainState
from harness.engine.trainer import Intervals, Trainer
from harness.engine.world import World
from harness.errors import RunError
from harness.monitor import Monitor
from harness.store.schema import Config, Cost, Evaluations, State
from harness.system.copy_on_write import is_unwritten
from harness.system.signals import StopRequest
from harness.system.tensors import local_shard

_SECONDS_BETWEEN_LOGS = 0.25

OnStop = Callable[[Callable[[], Update]], None]
"""It is called after the last update, before the hooks end, with a way to read the next update."""


class Diverged(RunError):
    """The loss or the weights stopped being finite."""


@dataclass(kw_only=True, eq=False)
class Engine:
    """The engine runs the training loop, and is the first argument of each event of a `Hook`.

    `engine.step` is the number of updates completed, and is the run's only clock. A hook may also
    use the run's `model`, `task`, `optimizer`, `folder`, `config`, `seed`, `clock` and
    `world.rank`. Numbers that it puts in the dict `engine.record` become columns of steps.csv.
    """

    train_state: TrainState
    objectives: Sequence[Objective]
    """The losses to minimise in each update, each with its optimizer. The first is the main one."""
    exchange: GradientExchange
    feed: Feed
    batch_split: BatchSplit
    evaluator: Evaluator
    hooks: Mapping[str, Hook]
    listeners: Listeners
    trainer: Trainer
    intervals: Intervals
    monitor: Monitor
    seed: int
    world: World
    folder: Path
    config: Config
    save: Callable[[], None]
    """Writes a checkpoint. Every rank calls it."""
    stop: StopRequest

    def __post_init__(self) -> None:
        self.model = self.train_state.model
        self.task = self.train_state.task
        self.groups = self.objectives[0].groups
        self.optimizer = self.groups.optimizer
        self.clock = self.intervals.clock

        self.step = 0
        self.record: Record = {}
        """The current update's row of steps.csv."""
        self.evaluations = Evaluations()
        self.cost = Cost()
        self.signal = 0
        """The signal that every rank has agreed to stop for, or 0."""

        self._skip = SkipStep(self.train_state, self.world, partial(self.emit, "on_gradients"))
        has_gradient_hooks = self.world.any(bool(self.listeners["on_gradients"]))
        self.train_step = Step(
            self.objectives,
            self.train_state,
            self.trainer,
            self.world,
            self.exchange,
            self._skip if has_gradient_hooks else None,
        )
        for objective in self.objectives:
            objective.groups.on_change.append(partial(self.emit, "after_new_groups"))
        set_engine_step(self.task, 0)

        self._losses = ["loss", *(f"loss_{further.name}" for further in self.objectives[1:])]
        self._validates = bool(validation_sets(self.feed))
        self._read_position: Callable[[], Any] | None = None
        self._unlogged: list[Record] = []
        self._evaluated_model = EvaluatedModel()
        self._started_hooks: set[str] = set()
        self._started_at = self._logged_at = time.perf_counter()
        self._save_timer = SaveTimer(self.trainer.checkpoint_minutes)

    def fit(self, until: int, on_stop: OnStop | None = None) -> None:
        """Train until that many updates are complete, a hook ends the run or a signal arrives."""
        with self._training(on_stop) as updates:
            while self.step < until and not (self.evaluations.stopped_early or self.signal):
                micro_batches, self._read_position = next(updates)
                reseed(self.seed, self.step, self.world.rank, device=self.world.device)
                self.record = {"step": self.step, "epoch": self.clock.epoch(self.step)}

                if self.clock.starts_epoch(self.step):
                    self.emit("on_epoch_start")
                self.emit("on_step_start")
                self.train_step(self.step, micro_batches, self.record)
                self._count_update()
                self.emit("on_step_end")
                if self.clock.starts_epoch(self.step):
                    self.emit("on_epoch_end")

                save_is_overdue = self._check_signals_and_timers()
                is_best = False
                if self._validates and (self.finished or self.intervals.evaluates(self.step)):
                    is_best = self._evaluate()
                is_stopping = self.finished or self.signal or self.step == self.intervals.stop_at
                if is_stopping or is_best or save_is_overdue or self.intervals.saves(self.step):
                    self.check_and_save()

    # What hooks may call.

    def stop_early(self) -> None:
        """End the run after this update, as finished. Every rank must call it alike."""
        self.evaluations.stopped_early = True

    def gradient_norm(self) -> Tensor:
        """Return the l2 norm of the whole gradient, which is the same on every rank."""
        return self.train_step.gradient_norm(self.groups)

    def skip_update(self) -> None:
        """Leave the current update out. Only `on_gradients` may call it.

        The weights, buffers and optimizer state stay as they were, and the clock goes on.
        """
        self._skip.request()

    def evaluating(self) -> AbstractContextManager[nn.Module]:
        """Yield the model that an evaluation would score, in eval mode and without gradients.

        Afterwards the model, the task and the random generators are as they were.
        """
        return self._evaluated_model.lend(self)

    def log_image(self, name: str, image: Any) -> None:
        """Log an image to the run's `samples/`, TensorBoard and the trackers.

        It is a PIL image, or a tensor of shape (H, W), (C, H, W) or, for a grid, (N, C, H, W).
        A tensor holds floats from 0 to 1, or bytes.
        """
        samples.log_image(self, name, image)

    def log_text(self, name: str, text: str) -> None:
        """Log a text to the run's `samples/`, TensorBoard and the trackers."""
        samples.log_text(self, name, text)

    # What the run calls.

    @property
    def finished(self) -> bool:
        """Whether the run has reached its end, or a hook has ended it."""
        return self.step >= self.clock.total or self.evaluations.stopped_early

    def emit(self, event: str, *arguments: object) -> None:
        """Call each hook that listens for `event`."""
        for listener in self.listeners[event].values():
            listener(self, *arguments)
            snapshot_tensors(self.record)

    def check_and_save(self) -> None:
        """Save a checkpoint, unless the run has diverged, which raises Diverged."""
        self._check_health()
        began = time.perf_counter()
        self.save()
        self._save_timer.note_save(began, time.perf_counter())

    def score(self, split: str) -> dict[str, float]:
        """Return the evaluated model's metrics on one split."""
        return self.evaluator.score_split(self.evaluated_model(), split)

    def validate(self) -> dict[str, float]:
        """Return the metrics of every validation set. Nothing is logged, and no hook is told."""
        metrics: dict[str, float] = {}
        for split in validation_sets(self.feed):
            metrics.update(self.score(split))
        return metrics

    def evaluated_model(self) -> nn.Module:
        """Return the model that metrics describe: the trained one, unless a hook swaps it."""
        return self._evaluated_model.current(self)

    def state(self, other_ranks: Sequence[dict[str, Any]] = ()) -> State:
        """Return all that a resume needs. `other_ranks` are the task's states on ranks 1 and up."""
        self.groups.refresh()
        evaluated = self.evaluated_model()
        return State(
            step=self.step,
            lr=self.record.get("lr"),
            model=self.model.state_dict(),
            evaluated_model=None if evaluated is self.model else evaluated.state_dict(),
            optimizer=self.optimizer.state_dict(),
            groups=self.groups.member_names(),
            scaler=self.train_step.scaler.state_dict(),
            skipped_steps=self.train_step.skipped_steps,
            hooks=self._hook_states(),
            rng={"seed": self.seed},
            data_position=self._data_position(),
            progress=self.evaluations,
            cost=self.cost,
            flags=self.train_state.flags(),
            task=self.train_state.save_task(other_ranks),
            tuned=self.groups.changed_settings(),
            started_hooks=sorted(self._started_hooks),
            findings=self.task.engine_findings.stored(),
        )

    def load_state(self, state: State) -> None:
        """Go on from what `state()` returned."""
        assert state.flags is not None, "a stored state goes through harness.store.migrate first"
        self.train_state.set_flags(state.flags)  # first, since a change of mode may rewrite weights
        self.model.load_state_dict(state.model)
        self.train_state.load_task(state.task, self.world.rank)
        set_engine_step(self.task, state.step)
        self.groups.load_state(state.optimizer, state.groups, state.tuned)
        self.train_step.load_state(state)
        for name, hook in self.hooks.items():
            if name in state.hooks:
                hook.load_state_dict(state.hooks[name])

        self.step = state.step
        self.record = {"lr": state.lr}
        self.evaluations = state.progress
        self.cost = state.cost
        self._set_data_position(state.data_position)
        self._evaluated_model.forget()
        self._started_hooks = set(state.started_hooks)

    # The parts of the loop.

    @contextmanager
    def _training(self, on_stop: OnStop | None) -> Iterator[Iterator[Update]]:
        """Start the hooks and open the training data, and close both however the loop ends."""
        self._logged_at = time.perf_counter()
        self._started_at = self._logged_at - self.cost.elapsed
        self._save_timer.restart(self._logged_at)
        with ExitStack() as cleanup:
            cleanup.callback(self.train_step.release)
            for name in self.hooks:
                self._start_hook(name)
                if name in self.listeners["on_fit_end"]:
                    cleanup.callback(self.listeners["on_fit_end"][name], self)
            updates = self.feed.train(
                self.step, self._data_position(), self.batch_split, self.clock.batch_schedule
            )
            try:
                yield cleanup.enter_context(closing(updates))
            except Exception:
                # NaN weights make some models raise, and logging then names that as the cause.
                # With other ranks it can't be done, since they may not have raised.
                if self.world.size == 1:
                    self._log()
                raise
            self._log()
            self._set_data_position(self._data_position())  # while the stream is still open
            if on_stop:
                on_stop(lambda: next(updates))

    def _start_hook(self, name: str) -> None:
        """Call a hook's `on_fit_start`. What it freezes counts once, however often it resumes."""
        if name not in self.listeners["on_fit_start"]:
            return
        flags = self.train_state.flags() if name in self._started_hooks else None
        self.listeners["on_fit_start"][name](self)
        if flags:
            self.train_state.set_flags(flags)
        if self.hooks[name].every_rank:  # a hook of rank 0 alone only reports
            self._started_hooks.add(name)

    def _count_update(self) -> None:
        self.step += 1
        set_engine_step(self.task, self.step)
        self.cost.computed_steps += 1
        self.cost.elapsed = time.perf_counter() - self._started_at
        self.record["elapsed"] = self.cost.elapsed
        self._unlogged.append(self.record)

    def _check_signals_and_timers(self) -> bool:
        """Log if it is time to, and return whether a save is overdue. All ranks decide alike."""
        now = time.perf_counter()
        self.signal, log_is_due, save_is_overdue = self.world.all_reduce_max(
            self.stop.number,
            now - self._logged_at > _SECONDS_BETWEEN_LOGS,
            now > self._save_timer.due_at,
        )
        if log_is_due:
            self._log()
        return bool(save_is_overdue)

    def _log(self) -> None:
        """Fetch the waiting records from the device, and hand them to the hooks.

        Only here is a loss read. So a run may be a few updates past one that is not finite, and
        is then set back to that update.
        """
        records = self._unlogged
        self._unlogged = []
        self._logged_at = time.perf_counter()
        if not records:
            return
        fetch_values(records, self.world.device)
        if self.world.size > 1:
            average_losses(records, self.train_step.loss_names, self.world)

        for count, record in enumerate(records, start=1):
            was_skipped = self.train_step.skip and record.get("skipped")
            broken = [name for name in self._losses if not math.isfinite(record.get(name, 0))]
            if broken and not was_skipped:
                self.emit("on_log", records[:count])
                self.cost.computed_steps -= len(records) - count
                self.step = record["step"] + 1
                self.record = record
                raise self._diverged(f"the {broken[0]} is {record[broken[0]]} at")
        self.emit("on_log", records)

    def _evaluate(self) -> bool:
        """Score the validation sets and tell the hooks. Returns whether this is the best so far."""
        self._check_health()
        evaluations = self.evaluations
        evaluations.metrics = self.validate()
        self.emit("on_eval_end", evaluations.metrics)
        evaluations.metrics = self.world.gather(plain_metrics(evaluations.metrics))[0]

        value = self.monitor.value_in("trainer.monitor", evaluations.metrics)
        best_value = evaluations.best["value"] if evaluations.best else None
        is_best = self.monitor.better(value, best_value)
        if is_best:
            evaluations.best = {"step": self.step, "metric": self.monitor.metric, "value": value}
        self.emit("after_eval_end", evaluations.metrics)
        return is_best

    def _check_health(self) -> None:
        """Raise Diverged if a loss so far, or a weight, is not finite."""
        self._log()
        self.groups.warn_unoptimized()
        if self.world.any(not _all_finite(self.groups.parameters)):
            raise self._diverged("the weights are not finite after")

    def _diverged(self, symptom: str) -> Diverged:
        rate = self.record.get("lr", math.nan)
        return Diverged(f"{symptom} step {self.step - 1}, at rate {rate:.4g}")

    def _hook_states(self) -> dict[str, dict[str, Any]]:
        states = {name: hook.state_dict() for name, hook in self.hooks.items()}
        return {name: state for name, state in states.items() if state}

    def _data_position(self) -> Any:
        """Return where a stream has got to, which is too slow to work out at every update."""
        return self._read_position() if self._read_position else None

    def _set_data_position(self, position: Any) -> None:
        self._read_position = lambda: position


def _all_finite(parameters: Iterable[Tensor]) -> bool:
    # A frozen weight that nothing has written to can't have diverged, and is slow to read.
    written = [p for p in parameters if not is_unwritten(p)]
    weights = [local_shard(p) for p in written if p.is_floating_point() or p.is_complex()]
    nonempty = [weight for weight in weights if weight.numel()]  # a rank's shard may be empty
    return math.isfinite(nn.utils.get_total_norm(nonempty, math.inf))
