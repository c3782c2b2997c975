"""The memory of a rank with a model of 100 million parameters: in shards, whole, and under DDP."""

from __future__ import annotations

import time
from functools import partial
from pathlib import Path

from scripts.benchmark.timing import HARNESS, measure, race, write_stamps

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
    contenders = {
        "`trainer.shard=true`": partial(measure, *gpt, "trainer.shard=true", skip=1),
        "harness, whole": partial(measure, *gpt, skip=1),
        "a plain DDP loop": partial(measure, *TORCHRUN, "-m", __name__, skip=1),
    }
    race("A GPT of 101M on two ranks, an update", contenders, rounds)


def ddp() -> None:
    """Train the same model as one rank of a plain DDP loop."""
    import torch
    from torch.nn.functional import cross_entropy

    from harness.models import GPT

    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(GPT((CONTEXT,), 256, WIDTH, DEPTH))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    stamps = []
    for _ in range(UPDATES):
        tokens = torch.randint(256, (2, CONTEXT + 1))
        optimizer.zero_grad()
        cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()).backward()
        optimizer.step()
        stamps.append(time.perf_counter())
    if torch.distributed.get_rank() == 0:
        write_stamps(stamps)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    ddp()
