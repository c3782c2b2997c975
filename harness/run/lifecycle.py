"""One run in its folder: restore it, train it, save it and write its result."""

from __future__ import annotations

import logging
import os
import platform
from collections.abc import Generator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from harness.engine.hook import BuiltIn
from harness.engine.loop import Diverged
from harness.errors import InputError, RunError, describe_error
from harness.hooks.csv_log import CsvLog
from harness.run.base import Base
from harness.run.branch_data import measures_change
from harness.run.compatibility import check_folder
from harness.run.components import Components
from harness.run.divergence import diagnose
from harness.run.opening import announce, warn_of_the_state
from harness.run.starting_point import StartingPoint
from harness.schedules.survey import Survey
from harness.store import checkpoint
from harness.store.changes import differences
from harness.store.curves import draw_curves
from harness.store.folder import RunFolder, locked
from harness.store.schema import FORMAT, Checkpoint, Launch, Result, State
from harness.store.tables import EVALS, ROUNDS, STEPS, TableWriter, missing_rows
from harness.system.nested import map_nested
from harness.system.signals import StopRequest
from harness.version import VERSION

if TYPE_CHECKING:
    from harness.run.context import Pause

log = logging.getLogger(__name__)


class Run:
    """Ties an engine to a folder. Rank 0 alone reads and writes the folder."""

    def __init__(
        self, parts: Components, folder: RunFolder, launch: Launch, stop: StopRequest, quiet: bool
    ) -> None:
        self.parts, self.plan, self.world = parts, parts.plan, parts.world
        self.folder, self.launch = folder, launch
        self.checkpoints = checkpoint.Checkpoints(folder.checkpoints)
        self.base = Base(folder.path)
        silenced = {"progress": None} if quiet else {}
        self.engine = parts.engine(folder.path, self.save, stop, csv=CsvLog(), **silenced)
        self.kept = set(self.plan.intervals.keep_at)
        self.inputs = {"data": parts.feed.info.fingerprint, **self.plan.files()}

    def train(
        self, fork_steps: Generator[int, None, None] | None = None, pause: Pause | None = None
    ) -> Result:
        """Continue to the end, the pause or a signal."""
        engine = self.engine
        with ExitStack() as held:
            self.world.run_on_rank0(lambda: self._take_folder(held))
            self._refuse_other_settings()
            self._restore(StartingPoint(self.parts, self.folder, self.launch, self.inputs).state())
            self._write(self._result("stopped"))
            try:
                for step in held.enter_context(closing(fork_steps)) if fork_steps else ():
                    engine.fit(step)
                engine.fit(pause.step if pause else engine.intervals.stop_at)
                if pause and engine.step == pause.step and not engine.finished:
                    self._rest(pause.is_scored)
                is_due = engine.finished and engine.feed.info.has_test
                test = engine.score("test") if is_due else None
                result = self._result("finished" if engine.finished else "stopped", test=test)
            except Diverged as error:
                cause = self.world.run_on_rank0(lambda: diagnose(self.folder.path).sentence)
                result = self._result("diverged", error=f"{error}. {cause}")
            except Exception as error:
                if not self.world.rank:
                    self._check_folder_is_there()  # which would be the true cause
                    with suppress(RunError, OSError):  # the disk may be what failed
                        self.folder.write_failure(self._result("failed"), error)
                    with suppress(Exception):
                        self._tell("on_result", self._result("failed", error=describe_error(error)))
                raise
            if not pause or result.over:
                self.world.run_on_rank0(self._draw)
            self._write(result)
            if not self.world.rank:
                self._tell("on_result", result)
        return result

    def checkpoint(self, state: State) -> Checkpoint:
        """`state`, as this run's own."""
        own: dict[str, Any] = {
            "format": FORMAT,
            "config": self.config,
            "inputs": self.inputs,
            "data": self.engine.feed.info,
            "legs": [list(leg) for leg in self.engine.clock.segments],
            "kept": sorted(step for step in self.kept if step <= state.step),
        }
        return Checkpoint(**vars(self.base.stripped(state)) | own)

    def save(self) -> None:
        self.engine.evaluated_model()  # every rank must take part in this
        if self.world.size > 1:
            train_state = self.engine.train_state
            own = map_nested(train_state.own_state(), torch.Tensor.cpu, torch.is_tensor)
            train_state.other_ranks = self.world.gather(own)[1:]
        state = self._written_in_shards() if self.parts.shards else None
        self.world.run_on_rank0(lambda: self._save(state or self.engine.state()))

    def prune(self) -> None:
        best = self.engine.evaluations.best
        spared = {*self.kept, best["step"]} if best else self.kept
        self.checkpoints.prune(self.plan.trainer.keep_checkpoints, spared)

    def holes(self, folder: Path, completed: int) -> list[str]:
        return missing_rows(folder, completed, self.plan.intervals.evaluates, self.plan.branch_step)

    def take_logs(self, source: Path, step: int) -> None:
        for table in (STEPS, EVALS):
            table.copy(source, self.folder.path, step)

    def _written_in_shards(self) -> State:
        from harness.distributed.checkpoint import written

        self.world.run_on_rank0(self._check_folder_is_there)
        folder = self.world.run_on_rank0(lambda: self.checkpoints.new_shards(self.engine.step))
        return written(self.engine.state(), folder, self.world)

    def _save(self, state: State) -> None:
        self._check_folder_is_there()
        self.checkpoints.save(self.checkpoint(state))
        self.prune()
        self._tell("on_save", self.checkpoints.path(self.engine.step))

    def _rest(self, is_scored: bool) -> None:
        self.engine.check_and_save()
        if is_scored:
            row = {"step": self.engine.step, **self.engine.validate()}
            if not self.world.rank:
                with closing(TableWriter(ROUNDS, self.folder.path, self.engine.step - 1)) as table:
                    table.append([row])

    def _tell(self, event: str, detail: object) -> None:
        for listener in self.engine.listeners[event].values():
            listener(self.engine, detail)

    def _take_folder(self, held: ExitStack) -> None:
        held.enter_context(locked(self.folder.path))
        self._place = self.folder.path.stat()
        check_folder(self.folder, self.plan, self.launch.overrides)  # again, now that it is ours

    def _check_folder_is_there(self) -> None:
        path = self.folder.path
        if not (self.folder.exists() and os.path.samestat(self._place, path.stat())):
            raise RunError(
                f"{path} was moved or removed during the run, so step {self.engine.step} can't be "
                "saved. If it was moved, resume it where it is now"
            )

    def _refuse_other_settings(self) -> None:
        first, *others = self.world.gather(self.plan.config)
        for key in (key for own in others for key in differences(first, own)):
            raise InputError(key, "differs between the ranks, which train one run together")

    def _restore(self, state: Checkpoint | None) -> None:
        engine = self.engine
        self._set_threads(state.config["trainer"]["threads"] if state else None)
        self.kept.update(state.kept if state else ())
        if (option := self.parts.pretrained) and option.kept and state:
            state = Base(option.kept.parent).filled(state, engine.model)
        elif option and option.kept:
            raise RunError(
                f"{self.folder.checkpoints} was emptied as the run began. Start it again"
            )
        self.parts.start(engine, state)
        if state and not engine.finished:
            warn_of_the_state(self.parts, state)
        survey = Survey.of(self.parts.scheduler.curve, engine.clock.total)
        if self.world.run_on_rank0(self._prepare_folder):
            self._begin_branch(state)
            self.save()  # from here on a branch needs nothing of its parent
        elif not state:
            announce(self.parts)
        else:
            self.world.run_on_rank0(self.prune)
            if not engine.finished:
                log.info("resuming at step %d of %d", engine.step, engine.clock.total)
        for warning in survey.warnings():
            log.warning("%s", warning)

    def _set_threads(self, before: int | None) -> None:
        config, threads = (
            self.plan.config,
            self.plan.trainer.threads or before or torch.get_num_threads(),
        )
        torch.set_num_threads(threads)
        if before not in (None, threads):
            log.warning(
                "trainer.threads was %d and is now %d, so sums will round differently",
                before,
                threads,
            )
        self.config = {**config, "trainer": {**config["trainer"], "threads": threads}}

    def _begin_branch(self, state: Checkpoint | None) -> None:
        if state and measures_change(state, self.plan, self.engine.feed.info):
            for hook in self.parts.hooks.values():
                if isinstance(hook, BuiltIn):
                    hook.after_new_data()

    def _prepare_folder(self) -> bool:
        """Returns whether this is the start of a branch."""
        folder, engine = self.folder, self.engine
        (folder.create if folder.is_blank() else folder.mend)(self.config, self.launch)
        folder.traceback.unlink(missing_ok=True)
        parent = self.plan.parent
        branching = bool(parent) and not self.checkpoints.steps()
        if branching:
            self.take_logs(Path(parent["checkpoint"]).parent.parent, engine.step)
        if option := self.parts.pretrained:
            runs = [*([option.kept.parent] if option.kept else ()), *folder.path.parent.glob("*/")]
            self.base.keep(option, engine.model, not self.checkpoints.steps(), runs)
        for hole in self.holes(folder.path, engine.step):
            log.warning("%s. The run goes on, but its log and curves lack them", hole)
        for step in sorted(self.kept - {*self.checkpoints.steps()}):
            if step < engine.step:
                log.warning("trainer.keep_at: step %d is past, and has no checkpoint", step)
        return branching

    def _draw(self) -> None:
        self._check_folder_is_there()
        try:
            draw_curves(self.folder.path, self.engine.step, self.engine.monitor.metric)
        except Exception as error:
            log.warning(
                "%s was not drawn: %s", self.folder.path / "curves.png", describe_error(error)
            )

    def _result(self, status: str, **more: Any) -> Result:
        engine, info = self.engine, self.engine.feed.info
        return Result(
            status=status,
            step=engine.step,
            total_steps=engine.clock.total,
            computed_steps=engine.cost.computed_steps,
            skipped_steps=engine.updater.skipped,
            elapsed=engine.cost.elapsed,
            monitor=str(engine.monitor),
            metrics=dict(engine.evaluations.metrics),
            best=engine.evaluations.best,
            validated_on=info.validated_on,
            signal=engine.signal,
            threads=self.config["trainer"]["threads"],
            data={key: getattr(info, key) for key in ("input_shape", "classes", "mean", "std")},
            inputs=self.inputs,
            versions={
                "lr-harness": VERSION,
                "torch": str(torch.__version__),
                "python": platform.python_version(),
            },
            **more,
        )

    def _write(self, result: Result) -> None:
        if not self.world.rank:
            self.folder.write_result(result)
