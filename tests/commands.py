"""Run several command lines in one launch of the ranks, which takes longer than a tiny run."""

import contextlib
import io
import json
import os
from pathlib import Path

from tests.support import torchrun


def on_two_ranks(*commands):
    """Returns each command's exit status and output, on the first rank."""
    Path("commands.json").write_text(json.dumps(commands, default=str))
    torchrun(module="tests.commands")
    return json.loads(Path("outcomes-0.json").read_text())


def all_on_two_ranks(*commands):
    for status, said in on_two_ranks(*commands):
        assert status == 0, said


if __name__ == "__main__":
    import harness.run.lifecycle
    from harness.cli.main import main

    harness.run.lifecycle.draw_curves = lambda *arguments: None
    outcomes = []
    for command in json.loads(Path("commands.json").read_text()):
        said = io.StringIO()
        with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
            outcomes.append((main(command), said.getvalue()))
    Path(f"outcomes-{os.environ['RANK']}.json").write_text(json.dumps(outcomes))
