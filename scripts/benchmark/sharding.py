"""The memory of a rank with a model of 100 million parameters: in shards, whole, and under DDP."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from scripts.benchmark.ddp_peer import ddp_command
from scripts.benchmark.timing import HARNESS, measure, race

WIDTH = 1024
DEPTH = 8
CONTEXT = 16
UPDATES = 4
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]


def sharding(folder: Path, rounds: int) -> None:
    """Measure an update, and the larger rank's memory. The harness also evaluates and saves."""
    file = folder / "letters"
    file.write_text("abcdefg " * 100)
    gpt = [*TORCHRUN, *HARNESS, "data=text", f"data.path={file}", "trainer.device=cpu"]
    gpt += [f"model.width={WIDTH}", f"model.depth={DEPTH}", f"data.context={CONTEXT}"]
    gpt += ["data.batch_size=4", f"trainer.duration={UPDATES}"]
    ddp = ddp_command(width=WIDTH, depth=DEPTH, context=CONTEXT, rows=2, updates=UPDATES)
    contenders = {
        "`trainer.shard=true`": partial(measure, *gpt, "trainer.shard=true", skip=1),
        "harness, not sharded": partial(measure, *gpt, skip=1),
        "a plain DDP loop": partial(measure, *TORCHRUN, *ddp, skip=1),
    }
    race("A GPT of 101M on two ranks, an update", contenders, rounds)
