"""Score saved weights. Overrides may point to other data."""

from __future__ import annotations

import json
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
    parser.add_argument("source", type=absolute_path, metavar="CHECKPOINT_OR_DIR")
    parser.add_argument(
        "--best", action="store_true", help="the folder's best checkpoint, not its last"
    )
    parser.add_argument("--json", action="store_true", help="print the metrics as JSON")
    parser.add_trust_flag()
    args = parser.parse_with_overrides(arguments)
    refuse_sweeps(args.overrides)

    load_torch()
    from harness.run.evaluate import evaluate
    from harness.run.saved import SavedCheckpoint

    with printing_to_stderr() if args.json else nullcontext():
        saved = SavedCheckpoint.find(args.source, args.best)
        saved.require_trust(args.trust)
        app = App(vars(args), saved.folder.launch())
        metrics = evaluate(app, saved, args.overrides)
    if not is_first_rank():
        return 0
    if args.json:
        print(json.dumps(replace_non_finite(metrics)))
    else:
        print(short_path(saved.file))
        print(metrics_line(metrics))
    return 0
