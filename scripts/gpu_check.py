"""Check a device in under ten minutes, and print the tables for docs/speed.md.

It runs the tests that need a device (bf16, fp16, compile, resume), kills a deterministic run and
compares its bits, and times the harness against Lightning. It needs the `dev` extra.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]


def steps(device: str) -> dict[str, list[str]]:
    kill = ["scripts.kill_test", "--kills=3", f"trainer.device={device}"]
    return {
        "Precisions, compile and resume": ["pytest", "-q", "tests/device/test_real.py"],
        "Kills": [*kill, "trainer.deterministic=true"],
        "Benchmark": ["scripts.benchmark", "--quick", "--only", "resnet", "bf16", "mlp"],
    }


def check(device: str) -> bool:
    """A step that fails stops no other."""
    environment = {**os.environ, "HARNESS_TEST_DEVICE": device}
    rows, tables, passed = [], [], True
    for name, command in steps(device).items():
        print(f"{name}...", file=sys.stderr, flush=True)
        began = time.monotonic()
        done = subprocess.run(
            [sys.executable, "-m", *command],
            cwd=ROOT,
            env=environment,
            text=True,
            capture_output=True,
            check=False,
        )
        outcome = done.stdout.strip().rpartition("\n")[2]
        if done.returncode:
            print(done.stdout[-4000:], done.stderr[-4000:], file=sys.stderr)
            passed, outcome = False, "FAILED"
        elif name == "Benchmark":
            tables, outcome = [done.stdout], "Below"
        rows.append(f"| {name} | {outcome} | {time.monotonic() - began:.0f} s |")
    print("| Check | Outcome | Time |", "|---|---|--:|", *rows, "", *tables, sep="\n")
    return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "mps", "cpu"], default="cuda")
    chosen = parser.parse_args().device
    if not torch.get_device_module(chosen).is_available():
        parser.error(f"torch finds no {chosen} device. To try this script out, add --device=cpu")
    print(f"On {torch.cuda.get_device_name() if chosen == 'cuda' else chosen}:\n")
    sys.exit(not check(chosen))
