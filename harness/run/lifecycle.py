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

from harness.engine.loop import Diverged
from harness.engine.nested import mapped
from harness.errors import RunError, describe
from harness.hooks.csv_log import CsvLog
from harness.run.base import Base
from harness.run.opening import announce, warn_of_unsaved_flags
from harness.run.parts import Parts
from harness.run.reopen import check_folder, refuse_changed_inputs, refuse_changes
from harness.run.upgrade import corrections
from harness.schedules.survey import Survey
from harness.store import checkpoint
from harness.store.folder import RunFolder, locked
from harness.store.plot import draw_curves
from harness.store.schema import FORMAT, Checkpoint, Evaluations, Launch, Result, State
from harness.store.tables import EVALS, ROUNDS, STEPS, TableWriter, holes
from harness.system.signals import StopRequest
from harness.version import VERSION

if TYPE_CHECKING:
    from harness.run.start import Pause

log = logging.getLogger(__name__)


class Run:
    """Ties an engine to a folder. Rank 0 alone reads and writes the folder."""

    def __init__(
        self, parts: Parts, folder: RunFolder, launch: Launch, stop: StopRequest, quiet: bool
    ) -> None:
        self.parts, self.plan, self.world = parts, parts.plan, parts.world
        self.folder, self.launch = folder, launch
        self.checkpoints = checkpoint.Checkpoints(folder.checkpoints)
        self.base = Base(folder.path)
        silenced = {"progress": None} if quiet else {}
        self.engine = parts.engine(folder.path, self.save, stop, csv=CsvLog(), **silenced)
        self.inputs = {"data": parts.feed.info.fingerprint, **self.plan.files()}

    def train(
        self, waypoints: Generator[int, None, None] | None = None, pause: Pause | None = None
    ) -> Result:
        """Continue to the end, the pause or a signal."""
        engine = self.engine
        with ExitStack() as held:
            self.world.on_first(lambda: self._take_folder(held))
            self._restore(self.world.on_first(self._state_to_restore))
            self._write(self._result("stopped"))
            try:
                for step in held.enter_context(closing(waypoints)) if waypoints else ():
                    engine.fit(step)
                engine.fit(pause.step if pause else engine.timetable.stop_at)
                if pause and engine.step == pause.step and not engine.finished:
                    self._rest(pause.is_scored)
                is_due = engine.finished and engine.feed.info.has_test
                test = engine.score("test") if is_due else None
                result = self._result("finished" if engine.finished else "stopped", test=test)
            except Diverged as error:
                result = self._result("diverged", error=str(error))
            except Exception as error:
                if not self.world.rank:
                    self._check_folder_is_there()  # which would be the true cause
                    with suppress(RunError, OSError):  # the disk may be what failed
                        self.folder.write_failure(self._result("failed"), error)
                    with suppress(Exception):
                        self._tell("on_result", self._result("failed", error=describe(error)))
                raise
            if not pause or result.over:
                self.world.on_first(self._draw)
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
        }
        return Checkpoint(**vars(self.base.stripped(state)) | own)

    def save(self) -> None:
        self.engine.evaluated_model()  # every rank must take part in this
        if self.world.size > 1:
            learner = self.engine.learner
            own = mapped(learner.own_state(), torch.Tensor.cpu, torch.is_tensor)
            learner.other_ranks = self.world.gather(own)[1:]
        self.world.on_first(self._save)

    def prune(self) -> None:
        best = self.engine.evaluations.best
        self.checkpoints.prune(self.plan.trainer.keep_checkpoints, best["step"] if best else None)

    def take_logs(self, source: Path, step: int) -> None:
        for table in (STEPS, EVALS):
            table.copy(source, self.folder.path, step)

    def _save(self) -> None:
        self._check_folder_is_there()
        self.checkpoints.save(self.checkpoint(self.engine.state()))
        self.prune()
        self._tell("on_save", self.checkpoints.path(self.engine.step))

    def _rest(self, is_scored: bool) -> None:
        self.engine.check_and_save()
        if is_scored:
            row = {"step": self.engine.step, **self.engine.score("val")}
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

    def _state_to_restore(self) -> Checkpoint | None:
        """The folder's newest checkpoint or else, for a branch, its parent's."""
        config, state = self.plan.config, self.checkpoints.newest()
        if state:
            # Against the checkpoint's config too, since config.yaml may have been edited.
            refuse_changes(self.folder, state.config, config, self.launch.overrides)
            refuse_changed_inputs(state.inputs, self.inputs)
            self._check_examples(state)
            self.checkpoints.set_aside_after(state.step)
        elif config.get("parent"):
            state = checkpoint.read(Path(config["parent"]["checkpoint"]))
            refuse_changed_inputs(state.inputs, {"data": self.inputs["data"]})
            self._check_examples(state)
            old, new = state.config["hooks"], config["hooks"]
            state.started_hooks = [n for n in state.started_hooks if old.get(n) == new.get(n)]
            # The parent's best checkpoint stays with the parent, and so does the work it did.
            state.progress, state.cost.computed_steps = Evaluations(state.progress.metrics), 0
        return state

    def _check_examples(self, state: Checkpoint) -> None:
        if before := state.data.examples_checksum:  # format 1 has only the fingerprint
            now = self.engine.feed.info.examples_checksum
            refuse_changed_inputs({"data": before}, {"data": str(now)})

    def _restore(self, state: Checkpoint | None) -> None:
        engine, config = self.engine, self.plan.config
        before = state.config["trainer"]["threads"] if state else None
        threads = self.plan.trainer.threads or before or torch.get_num_threads()
        torch.set_num_threads(threads)
        if before not in (None, threads):
            log.warning(
                "trainer.threads was %d and is now %d, so sums will round differently",
                before,
                threads,
            )
        self.config = {**config, "trainer": {**config["trainer"], "threads": threads}}
        if (option := self.parts.pretrained) and option.kept and state:
            state = Base(option.kept.parent).filled(state, engine.model)
        elif option and option.kept:
            raise RunError(
                f"{self.folder.checkpoints} was emptied as the run began. Start it again"
            )
        self.parts.start(engine, state)
        if state and not state.flags and not engine.finished:
            engine.groups.news_level = logging.WARNING  # format 1 never trained what was thawed
            for correction in corrections(self.parts, state):
                log.warning("an earlier version began this run, and %s", correction)
        if state and state.flags and not engine.finished:
            warn_of_unsaved_flags(engine.model, state.flags)
        survey = Survey.of(self.parts.scheduler.curve, engine.clock.total)
        if self.world.on_first(self._prepare_folder):
            self.save()  # from here on a branch needs nothing of its parent
        elif not state:
            announce(self.parts)
        else:
            self.world.on_first(self.prune)
            if not engine.finished:
                log.info("resuming at step %d of %d", engine.step, engine.clock.total)
        for warning in survey.warnings():
            log.warning("%s", warning)

    def _prepare_folder(self) -> bool:
        """Returns whether this is the start of a branch."""
        folder, engine = self.folder, self.engine
        (folder.create if folder.is_blank() else folder.mend)(self.config, self.launch)
        folder.traceback.unlink(missing_ok=True)
        parent = self.config.get("parent") or {}
        branching = bool(parent) and not self.checkpoints.steps()
        if branching:
            self.take_logs(Path(parent["checkpoint"]).parent.parent, engine.step)
        if option := self.parts.pretrained:
            runs = [*([option.kept.parent] if option.kept else ()), *folder.path.parent.glob("*/")]
            self.base.keep(option, engine.model, not self.checkpoints.steps(), runs)
        since = parent.get("step", 0)
        for hole in holes(folder.path, engine.step, engine.timetable.eval_every, since):
            log.warning("%s. The run goes on, but its log and curves lack them", hole)
        return branching

    def _draw(self) -> None:
        self._check_folder_is_there()
        try:
            draw_curves(self.folder.path, self.engine.step, self.engine.monitor.metric)
        except Exception as error:
            log.warning("%s was not drawn: %s", self.folder.path / "curves.png", describe(error))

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
