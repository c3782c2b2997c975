"""Write a run's weights as safetensors, with what is needed to use them."""

from __future__ import annotations

from harness.cli.arguments import Parser, absolute_path
from harness.system.process import load_torch
from harness.system.shell import short_path


def run(arguments: list[str]) -> int:
    """Export a checkpoint, list the files written, and return the exit status."""
    parser = Parser("export", __doc__)
    parser.add_argument("source", type=absolute_path, metavar="CHECKPOINT_OR_DIR")
    parser.add_argument(
        "--out", type=absolute_path, required=True, metavar="FOLDER", help="a new or empty folder"
    )
    parser.add_argument(
        "--best", action="store_true", help="the folder's best checkpoint, not its last"
    )
    parser.add_argument(
        "--merge", action="store_true", help="a whole model, in place of a LoRA adapter"
    )
    parser.add_trust_flag()
    args = parser.parse_args(arguments)

    load_torch()
    from harness.run.export import export
    from harness.run.saved import SavedCheckpoint

    saved = SavedCheckpoint.find(args.source, args.best)
    saved.require_trust(args.trust)
    files = export(saved, args.out, args.merge)
    print(f"wrote step {saved.checkpoint.step:,} to {short_path(args.out)}: {', '.join(files)}")
    return 0
