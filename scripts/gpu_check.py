"""Check a device in under ten minutes, and print the tables for docs/speed.md.

It runs the tests that need a device (bf16, fp16, compile, resume), kills a deterministic run and
compares its bits, times the harness against Lightning, and times what reseeding costs an LSTM. It
needs the `dev` extra.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

from harness.engine.randomness import reseed

ROOT = Path(__file__).parents[1]
_LSTM_PASSES = 30


def checks(device: str) -> dict[str, list[str]]:
    """Return each check's name, with the arguments of `python -m` that run it."""
    kill = ["scripts.kill_test", "--kills=3", f"trainer.device={device}"]
    return {
        "Precisions, compile and resume": ["pytest", "-q", "tests/device/test_real.py"],
        "Kills": [*kill, "trainer.deterministic=true"],
        "Benchmark": ["scripts.benchmark", "--quick", "--only", "resnet", "bf16", "mlp"],
    }


def run_checks(device: str) -> bool:
    """Run every check, even after one fails, and print the tables. Returns whether all passed."""
    lines = ["| Check | Outcome | Time |", "|---|---|--:|"]
    benchmark_tables = []
    all_passed = True
    for name, arguments in checks(device).items():
        print(f"{name}...", file=sys.stderr, flush=True)
        began = time.monotonic()
        process = _run_module(arguments, device)
        if process.returncode:
            print(process.stdout[-4000:], process.stderr[-4000:], file=sys.stderr)
            all_passed = False
            outcome = "FAILED"
        elif name == "Benchmark":
            benchmark_tables.append(process.stdout)
            outcome = "Below"
        else:
            outcome = process.stdout.strip().rpartition("\n")[2]  # its last line
        lines.append(f"| {name} | {outcome} | {time.monotonic() - began:.0f} s |")
    began = time.monotonic()
    outcome = describe_lstm_reseeding(torch.device(device))
    lines.append(
        f"| Reseeding an LSTM with dropout | {outcome} | {time.monotonic() - began:.0f} s |"
    )
    print("\n".join([*lines, "", *benchmark_tables]))
    return all_passed


def describe_lstm_reseeding(device: torch.device) -> str:
    """Time an LSTM's passes with and without the reseed that comes before each update.

    cuDNN keeps the state of a recurrent layer's dropout, and builds it again after each reseed.
    """
    lstm = torch.nn.LSTM(128, 128, num_layers=2, dropout=0.1).to(device)
    inputs = torch.randn(32, 16, 128, device=device)

    def milliseconds_per_pass(reseeds: bool) -> float:
        began = time.perf_counter()
        for step in range(_LSTM_PASSES):
            if reseeds:
                reseed(step, device=device)
            outputs, _ = lstm(inputs)
            outputs.sum().backward()
        torch.get_device_module(device).synchronize()
        return 1000 * (time.perf_counter() - began) / _LSTM_PASSES

    milliseconds_per_pass(reseeds=True)  # the first passes also load the kernels
    with_reseed = milliseconds_per_pass(reseeds=True)
    without = milliseconds_per_pass(reseeds=False)
    return f"{with_reseed:.2f} ms a pass, and {without:.2f} ms without"


def _run_module(arguments: list[str], device: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [sys.executable, "-m", *arguments],
        cwd=ROOT,
        env={**os.environ, "HARNESS_TEST_DEVICE": device},
        text=True,
        capture_output=True,
        check=False,
    )


def main() -> None:
    """Check the device that the command line names, and exit with 1 if a check fails."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "mps", "cpu"], default="cuda")
    device = parser.parse_args().device
    if not torch.get_device_module(device).is_available():
        parser.error(f"torch finds no {device} device. To try this script out, add --device=cpu")
    device_name = torch.cuda.get_device_name() if device == "cuda" else device
    print(f"On {device_name}:\n")
    if not run_checks(device):
        sys.exit(1)


if __name__ == "__main__":
    main()
