"""One rank of a plain DDP loop, which trains our GPT on random tokens and notes the times."""

from __future__ import annotations

import argparse
import time

from scripts.benchmark.timing import write_stamps

_VOCABULARY = 256
_SIZES = ("width", "depth", "context", "rows", "updates")


def ddp_command(*, width: int, depth: int, context: int, rows: int, updates: int) -> list[str]:
    """Return Python's arguments for one rank. `rows` are those of a rank's batch."""
    sizes = (width, depth, context, rows, updates)
    return ["-m", "scripts.benchmark.ddp_peer", *map(str, sizes)]


def main() -> None:
    """Train as the command line says."""
    import torch
    from torch.nn.functional import cross_entropy

    from harness.models import GPT

    parser = argparse.ArgumentParser(description=__doc__)
    for name in _SIZES:
        parser.add_argument(name, type=int)
    parser.add_argument("--bucket-megabytes", type=int)
    args = parser.parse_args()

    torch.distributed.init_process_group("gloo")
    gpt = GPT((args.context,), _VOCABULARY, args.width, args.depth)
    model = torch.nn.parallel.DistributedDataParallel(gpt, bucket_cap_mb=args.bucket_megabytes)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    stamps = []
    for _ in range(args.updates):
        tokens = torch.randint(_VOCABULARY, (args.rows, args.context + 1))
        optimizer.zero_grad()
        cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()).backward()
        optimizer.step()
        stamps.append(time.perf_counter())
    if torch.distributed.get_rank() == 0:
        write_stamps(stamps)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
