"""Show that a run stays the same through evaluations, micro-batches and a resume."""

from __future__ import annotations

import math
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from harness.checks import verdicts
from harness.checks.trace import Trace
from harness.checks.verdicts import Verdict
from harness.errors import InputError, RunError, join_names
from harness.run.rehearsal import Rehearsal, Subject, rehearse_in_new_process
from harness.store.expected_losses import remove_expected_losses
from harness.store.folder import RunFolder
from harness.system.process import rank_count

UPDATES = 6
"""The length of a rehearsal. The schedule is still that of the whole run."""

_STRAIGHT = {
    "stop_at": None,
    "keep_at": None,
    "eval_every": "100%",
    "checkpoint_every": None,
    "checkpoint_minutes": None,
    "keep_checkpoints": 1,
}
_EVALUATED = {**_STRAIGHT, "eval_every": 1, "checkpoint_every": 2}


@dataclass(frozen=True)
class CheckResult:
    """The findings of `harness.check`, whose `passed` is True if nothing differs that shouldn't.

    `verdicts` has an item for each way in which the run was trained, with a `name`, a `status` and
    a `detail`. `pandas.DataFrame(result)` makes a table of those. `record` is a line on what was
    worked out about the model and the loss, and `warnings` lists the run's warnings.
    """

    record: str
    warnings: list[str]
    verdicts: list[Verdict]

    @property
    def passed(self) -> bool:
        """Whether nothing differs that shouldn't."""
        return all(verdict.status != "differs" for verdict in self.verdicts)

    def __iter__(self) -> Iterator[Verdict]:
        return iter(self.verdicts)


def check_run(
    subject: Subject, rehearse: Callable[[Rehearsal], Trace] = rehearse_in_new_process
) -> CheckResult:
    """Train the subject's first updates in several ways, in a temporary folder, and compare."""
    if rank_count() > 1:
        raise InputError("check", "starts its own processes: run it without torchrun")
    with TemporaryDirectory(prefix="harness-check-") as scratch:
        return _Check(subject, Path(scratch), rehearse).run()


class _Check:
    """Runs the rehearsals, and only those that the earlier ones leave a need for."""

    def __init__(
        self, subject: Subject, scratch: Path, rehearse: Callable[[Rehearsal], Trace]
    ) -> None:
        self._subject = subject
        self._folder = scratch / "run"
        self._run_rehearsal = rehearse

    def run(self) -> CheckResult:
        straight = self._rehearse(_STRAIGHT)
        if straight.error:
            raise (
                InputError("", straight.error) if straight.was_refused else RunError(straight.error)
            )
        losses = [update.figures["loss"] for update in straight.updates.values()]
        summary = f"{len(losses)} updates, with losses from {losses[0]:.4g} to {losses[-1]:.4g}"
        lines = [Verdict("straight", "same", summary), *self._compare_with(straight)]
        return CheckResult(straight.record, straight.warnings, lines)

    def _compare_with(self, straight: Trace) -> list[Verdict]:
        evaluated = self._rehearse(_EVALUATED, with_reporters=True)
        if evaluated.error:
            return [Verdict("with evaluations and saves", "differs", f"fails: {evaluated.error}")]

        pause_step = math.ceil(len(evaluated.updates) / 2)
        paused = self._rehearse(_EVALUATED, with_reporters=True, until=pause_step)
        if paused.error:
            return [Verdict("started again", "differs", f"fails: {paused.error}")]
        second_start = verdicts.judge_second_start("started again", evaluated, paused)
        if second_start.status == "differs":  # then every other comparison would differ too
            return [second_start]

        # Where two starts have the same bits, no later difference can be put down to rounding.
        exact = straight.is_on_cpu and not verdicts.first_gap(evaluated, paused, exact=True)
        resume = self._judge_resume(evaluated, paused, exact)
        evaluations = self._judge_evaluations(straight, evaluated, exact)
        return [evaluations, self._judge_micro_batches(straight), resume]

    def _judge_resume(self, evaluated: Trace, paused: Trace, exact: bool) -> Verdict:
        name = "paused and resumed"
        if len(paused.updates) == len(evaluated.updates):
            return Verdict(name, "skipped", "the run has only one update")
        # The run's own check would stop at the first loss that differs, and this one sees more.
        remove_expected_losses(RunFolder(self._folder))
        resumed = self._rehearse(_EVALUATED, with_reporters=True, is_resume=True)
        if resumed.error:
            return Verdict(name, "differs", f"fails: {resumed.error}")
        return verdicts.judge_resume(name, evaluated, paused, resumed, exact)

    def _judge_evaluations(self, straight: Trace, evaluated: Trace, exact: bool) -> Verdict:
        name = "with evaluations and saves"
        gap = verdicts.first_gap(straight, evaluated, exact)
        if gap is None:
            return verdicts.same(name, straight, evaluated)
        if evaluated.acting_on_evaluations and not verdicts.is_left_in_eval_mode(
            straight, evaluated
        ):
            silent = self._rehearse(
                _STRAIGHT, with_reporters=True, intervention="silent evaluations"
            )
            if not (silent.error or verdicts.first_gap(straight, silent, exact)):
                actors = join_names(evaluated.acting_on_evaluations)
                detail = f"differs only by what {actors} does after an evaluation or a save"
                return Verdict(name, "explained", detail)
        return verdicts.blame_evaluations(name, straight, evaluated, gap)

    def _judge_micro_batches(self, straight: Trace) -> Verdict:
        if straight.largest_pass < 2:
            return Verdict("in micro-batches", "skipped", "each pass has one example already")
        size = math.ceil(straight.largest_pass / 2)
        name = f"in micro-batches of {size}"
        in_halves = {**_STRAIGHT, "micro_batch_size": size}
        split = self._rehearse(in_halves)
        if split.was_refused:
            return Verdict(name, "skipped", f"they would be refused. {split.error}")
        if split.error:
            return Verdict(name, "differs", f"fails: {split.error}")
        if verdicts.first_gap(straight, split) is None:
            return verdicts.same(name, straight, split)
        whole_still = self._rehearse(_STRAIGHT, intervention="hold still")
        split_still = self._rehearse(in_halves, intervention="hold still")
        return verdicts.judge_micro_batches(name, straight, split, whole_still, split_still)

    def _rehearse(self, trainer_changes: dict[str, Any], until: int = UPDATES, **how: Any) -> Trace:
        """Each rehearsal but a resume starts in an empty folder, so the disk holds one run."""
        rehearsal = Rehearsal(
            subject=self._subject,
            folder=self._folder,
            until=until,
            trainer_changes=trainer_changes,
            **how,
        )
        if self._folder.exists() and not rehearsal.is_resume:
            shutil.rmtree(self._folder)
        return self._run_rehearsal(rehearsal)
