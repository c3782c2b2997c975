"""An update on two hosts that a 1 Gbit/s link joins: the harness against a plain DDP loop.

The hosts are two network namespaces of this machine, which takes Linux, iproute2 and root.
"""

from __future__ import annotations

import os
import signal
import statistics
import subprocess
import sys
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from scripts.benchmark.ddp_peer import ddp_command
from scripts.benchmark.timing import HARNESS, Measured, measure, race

WIDTH = 512
DEPTH = 4
CONTEXT = 64
ROWS_PER_RANK = 8
UPDATES = 12
WARM_UPDATES = 3
BUCKET_MEGABYTES = (1, 4, 10, 25)
"""The sizes at which DDP is tried. The last is torch's default."""

ADDRESSES = ("10.0.0.1", "10.0.0.2")
"""These, the port and the interface exist only inside the namespaces."""
PORT = 29500
INTERFACE = "link0"
LIMIT = ["tbf", "rate", "1gbit", "burst", "256kb", "latency", "50ms"]
WORK = "A GPT of 13M on two hosts at 1 Gbit/s, an update"
MODULE = "scripts.benchmark.two_hosts"


def two_hosts(folder: Path, rounds: int) -> None:
    """Time an update. The first row is DDP at the bucket size that did best."""
    file = folder / "letters"
    file.write_text("abcdefg " * 2000)
    gpt = [*HARNESS, "data=text", f"data.path={file}", "trainer.device=cpu", "hydra.run.dir=run"]
    gpt += [f"model.width={WIDTH}", f"model.depth={DEPTH}", f"data.context={CONTEXT}"]
    gpt += [f"data.batch_size={2 * ROWS_PER_RANK}", f"trainer.duration={UPDATES}"]
    ddp = ddp_command(
        width=WIDTH, depth=DEPTH, context=CONTEXT, rows=ROWS_PER_RANK, updates=UPDATES
    )

    with ExitStack() as cleanup:
        try:
            hosts = cleanup.enter_context(linked_namespaces())
        except (OSError, subprocess.CalledProcessError):
            print(f"| {WORK} | skipped: `ip netns` or `tc` is not allowed here | | | |")
            return
        commands = {}
        for megabytes in BUCKET_MEGABYTES:
            commands[f"DDP, buckets of {megabytes} MB"] = [*ddp, f"--bucket-megabytes={megabytes}"]
        commands["harness"] = gpt
        results: dict[str, list[Measured]] = {name: [] for name in commands}
        for _ in range(rounds):
            for name, command in commands.items():
                result = measure("-m", MODULE, *hosts, *command, skip=WARM_UPDATES)
                results[name].append(result)

    # Which row comes first is known only now, so the table is made from the stored rounds.
    peers = [name for name in results if name != "harness"]
    peers.sort(key=lambda name: statistics.median(run.seconds for run in results[name]))
    rows = [peers[0], "harness", *peers[1:]]
    race(WORK, {name: partial(results[name].pop, 0) for name in rows}, rounds)


@contextmanager
def linked_namespaces() -> Iterator[list[str]]:
    """Yield the names of two new network namespaces, and remove them afterwards.

    The link's ends are made inside them and go with them, so the machine's network is untouched.
    """
    hosts = [f"harness-{uuid.uuid4().hex[:12]}" for _ in ADDRESSES]
    with ExitStack() as cleanup:
        for host in hosts:
            _run("ip", "netns", "add", host)
            cleanup.callback(_run, "ip", "netns", "delete", host)
        far_end = ["peer", "name", INTERFACE, "netns", hosts[1]]
        _run("ip", "-n", hosts[0], "link", "add", INTERFACE, "type", "veth", *far_end)
        for host, address in zip(hosts, ADDRESSES, strict=True):
            _run("ip", "-n", host, "address", "add", f"{address}/24", "dev", INTERFACE)
            _run("ip", "-n", host, "link", "set", INTERFACE, "up")
            _run("ip", "-n", host, "link", "set", "lo", "up")
            _run("tc", "-n", host, "qdisc", "add", "dev", INTERFACE, "root", *LIMIT)
        yield hosts


def _run(*command: str) -> None:
    subprocess.run(command, check=True, capture_output=True)


def launch(hosts: Sequence[str], arguments: Sequence[str]) -> int:
    """Run Python with these arguments as one rank on each host. Returns 1 if either fails."""
    shared = {
        "MASTER_ADDR": ADDRESSES[0],
        "MASTER_PORT": str(PORT),
        "WORLD_SIZE": str(len(hosts)),
        "LOCAL_RANK": "0",
        "GLOO_SOCKET_IFNAME": INTERFACE,
        "OMP_NUM_THREADS": "1",  # as torchrun sets it
    }
    running = set()
    try:
        for rank, host in enumerate(hosts):
            command = ["ip", "netns", "exec", host, sys.executable, *arguments]
            environment = {**os.environ, **shared, "RANK": str(rank)}
            running.add(os.posix_spawnp(command[0], command, environment))
        while running:
            pid, status = os.wait()
            running.remove(pid)
            if status != 0:
                return 1
        return 0
    finally:
        for pid in running:  # it would wait for the failed rank
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    sys.exit(launch(sys.argv[1:3], sys.argv[3:]))
