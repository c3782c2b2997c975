"""Train a few updates of a config straight, with evaluations and saves, in micro-batches, and
paused and resumed, and show that they are the same run. It leaves no folder."""

from __future__ import annotations

import logging
import textwrap

from harness.checks.plan import warn_of_sweep_keys
from harness.cli.arguments import Parser
from harness.config.app import App
from harness.config.overrides import refuse_sweeps
from harness.run.check import CheckResult, check_run
from harness.run.rehearsal import ConfiguredRun

log = logging.getLogger(__name__)

_MARKS = {"same": "ok", "explained": "ok", "skipped": "--", "differs": "FAILED"}
_LINE_WIDTH = 100
_MARK_WIDTH = 8


def run(arguments: list[str]) -> int:
    """Check the run that the arguments describe. Return 1 if something differs that shouldn't."""
    parser = Parser("check", __doc__)
    args = parser.parse_with_overrides(arguments)
    refuse_sweeps(args.overrides)
    app = App(vars(args))
    job = app.job(app.compose(args.overrides))
    job.plan().at_some_pace().scheduler()  # what can be refused at once, is
    warn_of_sweep_keys(args.overrides)
    result = check_run(ConfiguredRun(job))
    _print_result(result)
    return 0 if result.passed else 1


def _print_result(result: CheckResult) -> None:
    for warning in result.warnings:
        log.warning("%s", warning)
    print(result.record)
    for verdict in result.verdicts:
        lines = textwrap.wrap(
            f"{verdict.name}: {verdict.detail}",
            _LINE_WIDTH,
            initial_indent=_MARKS[verdict.status].ljust(_MARK_WIDTH),
            subsequent_indent=" " * _MARK_WIDTH,
            break_long_words=False,
            break_on_hyphens=False,
        )
        print("\n".join(lines))
