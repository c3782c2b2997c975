"""One run in its folder: restore it, train it, and write its result."""

from __future__ import annotations

import logging
import platform
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from harness.checks.resume import ResumeCheck, ResumeMismatch
from harness.clock.batches import BatchSchedule
from harness.engine.feed import Update
from harness.engine.hook import BuiltIn
from harness.engine.loop import Diverged
from harness.errors import InputError, RunError, describe_error
from harness.hooks.csv_log import CsvLog
from harness.run.announce import announce_start, warn_of_differences
from harness.run.branch_data import changes_the_losses
from harness.run.checkpointer import Checkpointer
from harness.run.compatibility import check_folder
from harness.run.components import Components
from harness.run.context import Pause, RunContext
from harness.run.divergence import diagnose
from harness.run.final_score import score_test_set
from harness.run.out_of_memory import explain_out_of_memory
from harness.run.starting_point import find_starting_state
from harness.run.training import build_training
from harness.run.verification import Verification
from harness.schedules.survey import Survey
from harness.store.changes import differences
from harness.store.curves import draw_curves
from harness.store.folder import RunFolder, locked
from harness.store.frozen_weights import FrozenWeights, watch_frozen_weights
from harness.store.schema import Checkpoint, Launch, Result
from harness.store.tables import EVALS, FROZEN_COLUMN, ROUNDS, STEPS, TableWriter, missing_rows
from harness.system.tensors import is_out_of_memory
from harness.version import VERSION

log = logging.getLogger(__name__)


class Run:
    """Ties an engine to a folder. Rank 0 alone reads and writes the folder."""

    def __init__(
        self, components: Components, folder: RunFolder, launch: Launch, context: RunContext
    ) -> None:
        self.components = components
        self.plan = components.plan
        self.world = components.world
        self.folder = folder
        self.launch = launch
        self.context = context
        without_hooks = list(context.without_hooks)
        if context.quiet:
            without_hooks.append("progress")
        csv_log = CsvLog()
        self.resume_check = ResumeCheck()
        self.checkpointer = Checkpointer(components, folder, csv_log)
        self.training = build_training(
            components,
            folder.path,
            save=self._save,
            stop=context.stop,
            built_in_hooks={"resume_check": self.resume_check, "csv": csv_log},
            without_hooks=without_hooks,
            last_hooks=context.observers,
        )
        self.engine = self.training.engine
        self.verification = Verification(self.training, self.resume_check, folder)

    def train(self) -> Result:
        """Continue the run to its end, its pause or a signal, and write its result."""
        with ExitStack() as cleanup:
            self.world.run_on_rank0(lambda: self._lock_folder(cleanup))
            self._refuse_unequal_configs()
            stored_result = self.world.run_on_rank0(self.folder.result)
            self._restore()
            if not stored_result.over:  # so that a run that is killed reads as stopped
                self._write_result(self._result("stopped"))
            try:
                result = self._fit(cleanup, stored_result)
            except ResumeMismatch:
                self._end_with(stored_result)  # nothing was saved, so the run is where it was
                raise
            except Diverged as error:
                cause = self.world.run_on_rank0(lambda: diagnose(self.folder.path).sentence)
                result = self._result("diverged", error=f"{error}. {cause}")
            except Exception as error:
                if self.world.rank == 0:
                    self._record_failure(error)
                if is_out_of_memory(error):
                    raise self._explain_out_of_memory(error) from error
                raise
            # Neither a sweep's round nor a trial is worth a picture.
            if (result.over or not self.context.pause) and not self.plan.is_trial:
                self.world.run_on_rank0(self._draw_curves)
            if result.over:
                self.verification.forget()
            self._end_with(result)
        return result

    def missing_rows(self, folder: Path, step: int) -> list[str]:
        """Return a sentence on each log in `folder` that lacks some of the rows up to `step`."""
        return missing_rows(folder, step, self.plan.intervals.evaluates, self.plan.branch_step)

    def copy_logs(self, source: Path, step: int) -> None:
        """Replace this run's logs by those in the folder `source`, as they stood at `step`."""
        for table in (STEPS, EVALS):
            table.copy(source, self.folder.path, step)

    # Before training.

    def _lock_folder(self, cleanup: ExitStack) -> None:
        cleanup.enter_context(locked(self.folder.path))
        self.checkpointer.note_folder()
        check_folder(self.folder, self.plan, self.launch.overrides)  # again, now that it is ours

    def _refuse_unequal_configs(self) -> None:
        first, *others = self.world.gather(self.plan.config)
        for config in others:
            differing_keys = list(differences(first, config))
            if differing_keys:
                cause = "differs between the ranks, which train one run together"
                raise InputError(differing_keys[0], cause)

    def _restore(self) -> None:
        """Load the state that the run goes on from, and make the folder match it."""
        engine = self.engine
        state = find_starting_state(
            self.components, self.folder, self.launch, self.checkpointer.inputs
        )
        self._set_threads(state)
        state = self._with_frozen_weights(state)
        self.training.start(state)
        if state:
            self.checkpointer.protected_steps.update(state.kept)
            if not engine.finished:
                warn_of_differences(self.training, state)
                self.resume_check.expect_attributes(self.training.unsaved_state, state.digests)
        schedule_survey = Survey.of(self.training.scheduler.curve, engine.clock.total)

        is_new_branch = self.world.run_on_rank0(self._prepare_folder)
        if self.world.rank != 0:  # rank 0 has done so as it stored them
            watch_frozen_weights(self._model_to_store_once())
        if state:
            self.world.run_on_rank0(lambda: self._warn_of_missed_keep_points(state))
        if state is None:
            if not self.plan.is_trial:
                announce_start(self.training)
        elif is_new_branch:
            self._begin_branch(state)
        else:
            self.world.run_on_rank0(lambda: self.checkpointer.prune(engine))
            if not engine.finished:
                log.info("resuming at step %d of %d", engine.step, engine.clock.total)
                self.verification.expect_to_continue(state, self._result("stopped"))
        if not self.plan.is_trial:  # a shrunk curve has faults that the run's has not
            for warning in schedule_survey.warnings():
                log.warning("%s", warning)

    def _set_threads(self, state: Checkpoint | None) -> None:
        """Use the thread count that the run had, unless another is asked for."""
        previous = state.config["trainer"]["threads"] if state else None
        threads = self.plan.trainer.threads or previous or torch.get_num_threads()
        torch.set_num_threads(threads)
        self.checkpointer.threads = threads
        if previous not in (None, threads):
            log.warning(
                "trainer.threads was %d and is now %d, so sums will round differently",
                previous,
                threads,
            )

    def _with_frozen_weights(self, state: Checkpoint | None) -> Checkpoint | None:
        """Put the frozen pretrained weights from `base/` back into a checkpoint."""
        pretrained = self.components.pretrained
        if not (pretrained and pretrained.base_folder):
            return state
        if state is None:  # the model was built without its published weights
            cause = "was emptied as the run began. Start it again"
            raise RunError(f"{self.folder.checkpoints} {cause}")
        return FrozenWeights(pretrained.base_folder.parent).restore(state, self.engine.model)

    def _prepare_folder(self) -> bool:
        """Write or mend the folder's files. Returns whether this is the start of a branch."""
        step = self.engine.step
        if self.folder.is_blank():
            self.folder.create(self.checkpointer.config, self.launch)
        else:
            self.folder.mend(self.checkpointer.config, self.launch)
        self.folder.traceback.unlink(missing_ok=True)

        saved_steps = self.checkpointer.checkpoints.steps()
        is_new_branch = bool(self.plan.parent) and not saved_steps
        if is_new_branch:
            self.copy_logs(self.plan.parent_checkpoint.parent.parent, step)
        self._write_base_folder(overwrite=not saved_steps)

        for sentence in self.missing_rows(self.folder.path, step):
            log.warning("%s. The run goes on, but its log and curves lack them", sentence)
        return is_new_branch

    def _warn_of_missed_keep_points(self, state: Checkpoint) -> None:
        """Name each point of `trainer.keep_at` that is too late to be saved."""
        missed = self.checkpointer.protected_steps - set(self.checkpointer.checkpoints.steps())
        if self.engine.finished:  # its own may have been cleared away since, as `tune` does
            missed -= set(state.kept)
        for step in sorted(missed):
            if step < self.engine.step:
                log.warning("trainer.keep_at: step %d is past, and has no checkpoint", step)

    def _write_base_folder(self, overwrite: bool) -> None:
        """Store a pretrained model's config and frozen weights in the run's `base/`."""
        pretrained = self.components.pretrained
        if not pretrained:
            return
        # A parent, or a sibling in a sweep, may have stored the same frozen weights already.
        other_runs = list(self.folder.path.parent.glob("*/"))
        if pretrained.base_folder:
            other_runs.insert(0, pretrained.base_folder.parent)
        self.checkpointer.frozen_weights.write(
            pretrained.describe,
            self._model_to_store_once(),
            overwrite=overwrite,
            other_runs=other_runs,
        )

    def _model_to_store_once(self) -> torch.nn.Module | None:
        """Return the model, if its frozen weights go into `base/` and not into checkpoints."""
        pretrained = self.components.pretrained
        if pretrained and pretrained.stores_frozen_once:
            return self.engine.model
        return None

    def _begin_branch(self, state: Checkpoint) -> None:
        """Save a branch's first checkpoint. On new data, hooks first forget the parent's losses."""
        if changes_the_losses(state, self.plan, self.components.info):
            for hook in self.engine.hooks.values():
                if isinstance(hook, BuiltIn):
                    hook.after_new_data()
        self.checkpointer.save(self.training)  # from here on it needs nothing of its parent

    # Training.

    def _fit(self, cleanup: ExitStack, stored_result: Result) -> Result:
        """Train until the run ends or stops. If it ends, score the test set, where there is one."""
        engine = self.engine
        if self.context.fork_steps:  # in a sweep, jobs may share their first updates
            for step in cleanup.enter_context(closing(self.context.fork_steps(self))):
                engine.fit(step)

        pause = self.context.pause
        engine.fit(pause.step if pause else engine.intervals.stop_at, self._on_stop)
        if not engine.finished:
            return self._result("stopped")
        if self.plan.is_trial:  # the test set is for the final run alone
            return self._result("finished")
        probe_loss = None
        if self.plan.objects:  # a run of `harness.fit`, whose script may have changed since
            probe_loss = self.verification.final_probe_loss(stored_result, self._result("finished"))
        if not self.components.info.has_test:
            return self._result("finished", probe_loss=probe_loss)
        test, test_step = score_test_set(self.training, self.folder)
        return self._result("finished", test=test, test_step=test_step, probe_loss=probe_loss)

    def _save(self) -> None:
        """Write a checkpoint, unless a trial has finished: nothing will ever load its weights."""
        if not (self.plan.is_trial and self.engine.finished):
            self.checkpointer.save(self.training)

    def _on_stop(self, read_update: Callable[[], Update]) -> None:
        """When training stops before its end, record the next loss, to check a resume against.

        A pause is saved and scored first, so that the extra forward pass can't affect either.
        """
        if self.engine.finished:
            return
        pause = self.context.pause
        if pause and self.engine.step == pause.step:
            self._pause(pause)
        self.verification.record_next_loss(read_update, self._result("stopped"))

    def _pause(self, pause: Pause) -> None:
        """Save a checkpoint and, if the pause is scored, add validation metrics to rounds.csv."""
        self.engine.check_and_save()
        if not pause.is_scored:
            return
        row = {"step": pause.step, **self.engine.validate()}
        frozen = self.engine.train_state.flags().frozen
        if frozen:
            row[FROZEN_COLUMN] = len(frozen)
        if self.world.rank == 0:
            # Opening it drops any row for this step that an interrupted attempt left.
            with closing(TableWriter(ROUNDS, self.folder.path, pause.step - 1)) as table:
                table.append([row])

    # After training.

    def _end_with(self, result: Result) -> None:
        self._write_result(result)
        if self.world.rank == 0:
            self.engine.emit("on_result", result)

    def _record_failure(self, error: Exception) -> None:
        self.checkpointer.check_folder_is_there(self.engine.step)  # that would be the true cause
        with suppress(RunError, OSError):  # the disk may be what failed
            self.folder.write_failure(self._result("failed"), error)
        with suppress(Exception):
            self.engine.emit("on_result", self._result("failed", error=describe_error(error)))

    def _explain_out_of_memory(self, error: Exception) -> RunError:
        step = self.engine.step
        batch_size = (
            BatchSchedule(self.engine.clock.segments).before(step + 1).segments[-1].batch_size
        )
        batch_size = min(batch_size, self.components.feed.sizes.get("train", batch_size))
        first_rank = replace(self.components.batch_split, rank=0)  # it has the most examples
        largest_pass = max(rows.stop - rows.start for rows in first_rank.micro_batches(batch_size))
        return explain_out_of_memory(error, self.plan, self.folder.path, step, largest_pass)

    def _draw_curves(self) -> None:
        self.checkpointer.check_folder_is_there(self.engine.step)
        try:
            draw_curves(self.folder.path, self.engine.step, self.engine.monitor.metric)
        except Exception as error:  # a picture is not worth a failed run
            picture = self.folder.path / "curves.png"
            log.warning("%s was not drawn: %s", picture, describe_error(error))

    def _result(self, status: str, **details: Any) -> Result:
        engine = self.engine
        info = self.components.info
        return Result(
            status=status,
            step=engine.step,
            total_steps=engine.clock.total,
            computed_steps=engine.cost.computed_steps,
            skipped_steps=engine.train_step.skipped_steps,
            elapsed=engine.cost.elapsed,
            monitor=str(engine.monitor) if self.plan.has_validation else None,
            metrics=dict(engine.evaluations.metrics),
            best=engine.evaluations.best,
            validated_on=info.validated_on if self.plan.has_validation else None,
            signal=engine.signal,
            threads=self.checkpointer.threads,
            device=self.world.device.type,
            ranks=self.world.size,
            micro_batch_size=self.plan.trainer.micro_batch_size or 0,
            findings=engine.task.engine_findings.summary(),
            data={
                "input_shape": info.input_shape,
                "classes": info.classes,
                "mean": info.mean,
                "std": info.std,
            },
            inputs=dict(self.checkpointer.inputs),
            versions={
                "lr-harness": VERSION,
                "torch": str(torch.__version__),
                "python": platform.python_version(),
            },
            **details,
        )

    def _write_result(self, result: Result) -> None:
        if self.world.rank == 0:
            self.folder.write_result(result)
