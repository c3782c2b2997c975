"""Run command lines, or a module, on ranks. The test's process stands in for torchrun."""

import contextlib
import io
import json
import os
from pathlib import Path

from tests.forking import fork
from tests.loopback import TCPStore
from tests.support import finish

RANKS = 2


def run_module_on_two_ranks(module, *arguments):
    """As `run_module_on_ranks`, on two."""
    return run_module_on_ranks(RANKS, module, *arguments)


def run_module_on_ranks(ranks, module, *arguments):
    """Run a module on each rank, check that all exit with 0, and return each one's output."""
    store = TCPStore("127.0.0.1", 0, is_master=True)
    shared = {
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
    }
    processes = []
    try:
        for rank in range(ranks):
            env = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            processes.append(fork(*arguments, module=module, env=env))
        return [finish(process) for process in processes]
    finally:
        for process in processes:
            process.kill()


def on_two_ranks(*commands):
    """As `on_ranks`, on two."""
    return on_ranks(RANKS, *commands)


def on_ranks(ranks, *commands):
    """Run command lines in turn, and return each one's exit status and output on rank 0."""
    Path("commands.json").write_text(json.dumps(commands, default=str))
    run_module_on_ranks(ranks, __name__)
    return _read_outcomes(rank=0)


def all_on_two_ranks(*commands, status=0):
    """Run command lines in turn, and check the exit status of each on both ranks."""
    on_two_ranks(*commands)
    for rank in range(RANKS):
        for actual_status, output in _read_outcomes(rank):
            assert actual_status == status, output


def _read_outcomes(rank):
    return json.loads(Path(f"outcomes-{rank}.json").read_text())


def _run_commands_as_a_rank():
    import harness.run.lifecycle
    from harness.cli.main import main

    harness.run.lifecycle.draw_curves = lambda *arguments: None
    outcomes = []
    for command in json.loads(Path("commands.json").read_text()):
        output = io.StringIO()
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            status = main(command)
        outcomes.append((status, output.getvalue()))
    Path(f"outcomes-{os.environ['RANK']}.json").write_text(json.dumps(outcomes))


if __name__ == "__main__":
    _run_commands_as_a_rank()
