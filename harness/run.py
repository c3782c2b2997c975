"""One run in its folder: restore it, train it, save it and write its result."""

from __future__ import annotations

import logging
import platform
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from harness import saved
from harness.engine import checkpoint
from harness.engine.loop import Diverged, Progress
from harness.engine.preflight import preflight
from harness.errors import RunError
from harness.hooks.csv_log import CsvLog
from harness.parts import Parts
from harness.runs.folder import Result, RunFolder, locked
from harness.runs.plot import draw_curves
from harness.runs.reopen import is_blank, refuse_changed_inputs, refuse_changes
from harness.runs.tables import EVALS, STEPS
from harness.schedules.survey import Survey
from harness.signals import StopRequest
from harness.version import VERSION

log = logging.getLogger(__name__)


class Run:
    def __init__(
        self, parts: Parts, folder: Path, launch: Mapping[str, Any], stop: StopRequest
    ) -> None:
        self.parts, self.world, self.launch = parts, parts.world, launch
        self.folder = RunFolder(folder)
        self.checkpoints = checkpoint.Checkpoints(self.folder.checkpoints)
        self.engine = parts.engine(folder, self.save, stop, csv=CsvLog())
        self.inputs = {"data": parts.feed.info.fingerprint, **parts.files}

    def train(self, head_start: Callable[[Run], None] | None = None) -> Result:
        """Continue to the end, the pause or a signal. `head_start` may advance the run first."""
        with ExitStack() as held:
            held.callback(torch.set_num_threads, torch.get_num_threads())
            self.world.on_first(lambda: held.enter_context(locked(self.folder.path)))
            self._restore(self.world.on_first(self._state_to_restore))
            engine = self.engine
            self._write(self._result("stopped"))
            try:
                if head_start:
                    head_start(self)
                engine.fit(engine.timetable.stop_at)
                is_due = engine.finished and engine.feed.info.has_test
                test = engine.score("test") if is_due else None
                result = self._result("finished" if engine.finished else "stopped", test=test)
            except Diverged as error:
                result = self._result("diverged", error=str(error))
            except Exception as error:
                with suppress(RunError, OSError):  # the disk may be what failed
                    if not self.world.rank:
                        self.folder.write_failure(self._result("failed"), error)
                raise
            if not self.world.rank:
                draw_curves(self.folder.path, engine.step, engine.monitor.metric)
            self._write(result)
        return result

    def about(self) -> dict[str, Any]:
        """The part of a checkpoint that is the same at every step."""
        return {
            "config": self.config,
            "inputs": self.inputs,
            "data": asdict(self.parts.feed.info),
        }

    def state(self) -> dict[str, Any]:
        return self.about() | self.engine.state_dict()

    def save(self) -> None:
        self.engine.evaluated_model()  # every rank must take part in this
        self.world.on_first(self._save)

    def prune(self) -> None:
        best = self.engine.progress.best
        self.checkpoints.prune(self.parts.trainer.keep_checkpoints, best["step"] if best else None)

    def take_logs(self, source: Path, step: int) -> None:
        for table in (STEPS, EVALS):
            table.copy(source, self.folder.path, step)

    def _save(self) -> None:
        self.checkpoints.save(self.state())
        self.prune()

    def _state_to_restore(self) -> dict[str, Any] | None:
        """The folder's newest checkpoint or else, for a branch, its parent's."""
        config, overrides = self.parts.config, self.launch.get("overrides", [])
        if not is_blank(self.folder):
            refuse_changes(self.folder, self.folder.config(), config, overrides)
        state = self.checkpoints.newest()
        if state:
            # Against the checkpoint's config too, since config.yaml may have been edited.
            refuse_changes(self.folder, state["config"], config, overrides)
            refuse_changed_inputs(state["inputs"], self.inputs)
            self.checkpoints.set_aside_after(state["step"])
        elif config.get("parent"):
            state = checkpoint.read(Path(config["parent"]["checkpoint"]))
            refuse_changed_inputs(state["inputs"], {"data": self.inputs["data"]})
            # The parent's best checkpoint stays with the parent, and so does the work it did.
            state["progress"] = asdict(Progress(metrics=state["progress"]["metrics"]))
            state["cost"]["computed_steps"] = 0
        return state

    def _restore(self, state: dict[str, Any] | None) -> None:
        engine, config = self.engine, self.parts.config
        before = state["config"]["trainer"]["threads"] if state else None
        threads = self.parts.trainer.threads or before or torch.get_num_threads()
        torch.set_num_threads(threads)
        if before not in (None, threads):
            log.warning(
                "trainer.threads was %d and is now %d, so sums will round differently",
                before,
                threads,
            )
        self.config = {**config, "trainer": {**config["trainer"], "threads": threads}}
        if state:
            engine.load_state_dict(state)
        elif config.get("init_from"):
            saved.init_from(config["init_from"], engine.model)
        watched = {"trainer.monitor": engine.monitor.metric}
        if plateau := self.parts.scheduler.plateau:
            watched["scheduler.monitor"] = plateau.monitor
        preflight(engine, watched)
        survey = Survey.of(self.parts.scheduler.curve, engine.clock.total)
        if self.world.on_first(self._prepare_folder):
            self.save()  # from here on a branch needs nothing of its parent
        elif state:
            self.world.on_first(self.prune)
            if not engine.finished:
                log.info("resuming at step %d of %d", engine.step, engine.clock.total)
        for warning in survey.warnings():
            log.warning("%s", warning)

    def _prepare_folder(self) -> bool:
        """Returns whether this is the start of a branch."""
        if is_blank(self.folder):
            self.folder.create(self.config, self.launch)
        self.folder.traceback.unlink(missing_ok=True)
        parent = self.config.get("parent")
        if not parent or self.checkpoints.steps():
            return False
        self.take_logs(Path(parent["checkpoint"]).parent.parent, self.engine.step)
        return True

    def _result(self, status: str, **more: Any) -> Result:
        engine, info = self.engine, self.parts.feed.info
        return Result(
            status=status,
            step=engine.step,
            total_steps=engine.clock.total,
            computed_steps=engine.computed_steps,
            skipped_steps=engine.updater.skipped,
            elapsed=engine.elapsed,
            monitor=str(engine.monitor),
            metrics=dict(engine.progress.metrics),
            best=engine.progress.best,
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
