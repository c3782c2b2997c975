"""Score saved weights or, with no folder, the model that the overrides describe."""

from __future__ import annotations

import json
import os
import re
from contextlib import nullcontext

from harness.cli.arguments import Parser, absolute_path
from harness.cli.summary import metrics_line
from harness.config.app import App
from harness.config.overrides import refuse_sweeps
from harness.store.documents import replace_non_finite
from harness.system.process import is_first_rank, load_torch, printing_to_stderr
from harness.system.shell import short_path


def run(arguments: list[str]) -> int:
    """Evaluate a checkpoint, print its metrics, and return the exit status."""
    parser = Parser("evaluate", __doc__)
    parser.usage = "%(prog)s [CHECKPOINT_OR_DIR] [key=value ...] [options]"
    parser.add_argument(
        "--best", action="store_true", help="the folder's best checkpoint, not its last"
    )
    parser.add_argument("--json", action="store_true", help="print the metrics as JSON")
    parser.add_trust_flag()
    args = parser.parse_with_overrides(arguments, _is_source)
    refuse_sweeps(args.overrides)
    if len(args.sources) > 1:
        parser.error(f"{args.sources[1]} is not key=value, and one checkpoint is scored at a time")
    if not args.sources and (args.best or args.trust or not args.overrides):
        parser.error("give a checkpoint or a run folder, or else only model=... data=...")

    load_torch()
    from harness.run.evaluate import evaluate, evaluate_untrained
    from harness.run.saved import SavedCheckpoint

    with printing_to_stderr() if args.json else nullcontext():
        if args.sources:
            saved = SavedCheckpoint.find(absolute_path(args.sources[0]), args.best)
            saved.require_trust(args.trust)
            app = App(vars(args), saved.folder.launch())
            metrics = evaluate(app, saved, args.overrides)
            heading = short_path(saved.file)
        else:
            metrics = evaluate_untrained(App(vars(args)), args.overrides)
            heading = "with no training here:"
    if not is_first_rank():
        return 0
    if args.json:
        print(json.dumps(replace_non_finite(metrics)))
    else:
        print(heading)
        print(metrics_line(metrics))
    return 0


def _is_source(argument: str) -> bool:
    """A folder's name may have `=` in it too."""
    is_override = "=" in argument or re.fullmatch(r"~[\w.]+", argument)
    return not is_override or os.path.exists(os.path.expanduser(argument))  # noqa: PTH110, PTH111
