"""The costs that must not grow with a frozen model: a LoRA save, and the checks before training.

As a module, it is a run that writes down how long each of its saves takes.
"""

from __future__ import annotations

import json
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from scripts.benchmark.timing import Measured, measure, race

FEED_FORWARD_WIDTHS = {"100M": 2368, "400M": 14592}
"""The two models differ only in this, so their adapters are the same."""
UPDATES = 4


class Run(NamedTuple):
    """The whole of one run, its first save, and the median of its later saves."""

    whole: Measured
    first_save: Measured
    later_saves: Measured


def large_models(folder: Path, rounds: int) -> None:
    """Time a save under LoRA at two sizes, and measure a run's memory with and without checks."""
    rows = folder / "long_rows.jsonl"
    rows.write_text((json.dumps({"text": "abcdefg " * 8}) + "\n") * 2)
    checked: dict[str, list[Run]] = {}
    unchecked: dict[str, list[Run]] = {}
    for size, width in FEED_FORWARD_WIDTHS.items():
        _write_model(folder / size, width)
        checked[size] = []
        unchecked[size] = []
    for _ in range(rounds):
        for size in FEED_FORWARD_WIDTHS:
            checked[size].append(_run(folder / size, rows, "checked"))
            unchecked[size].append(_run(folder / size, rows, "unchecked"))

    works = {"The first LoRA save": "first_save", "A later LoRA save": "later_saves"}
    for work, part in works.items():
        saves = {f"{size} frozen": _replay(runs, part) for size, runs in checked.items()}
        race(work, saves, rounds, memory=False)
    for size in FEED_FORWARD_WIDTHS:
        contenders = {
            "with no checks before training": _replay(unchecked[size], "whole"),
            "harness": _replay(checked[size], "whole"),
        }
        race(f"LoRA on {size}, a run of {UPDATES} updates", contenders, rounds)


def _replay(runs: list[Run], part: str) -> Callable[[], Measured]:
    """Return a contender that gives what each round has measured, since a run fills three rows."""
    return partial(next, (getattr(run, part) for run in runs))


def _write_model(folder: Path, feed_forward_width: int) -> None:
    import transformers

    transformers.logging.disable_progress_bar()
    config_class: Any = transformers.LlamaConfig
    model_class: Any = transformers.LlamaForCausalLM
    config = config_class(
        vocab_size=8192,
        hidden_size=1024,
        intermediate_size=feed_forward_width,
        num_hidden_layers=8,
        num_attention_heads=8,
        tie_word_embeddings=True,
    )
    model_class(config).save_pretrained(folder)
    transformers.ByT5Tokenizer().save_pretrained(folder)


def _run(model: Path, rows: Path, checks: str) -> Run:
    times_file = model / "save_seconds.json"
    overrides = ["data=jsonl", f"data.path={rows}", f"data.val_path={rows}", "data.batch_size=1"]
    overrides += [f"model.name={model}", "model.lora.r=8", "trainer.device=cpu"]
    overrides += [f"trainer.duration={UPDATES}", "trainer.eval_every=100%"]
    whole = measure("-m", __name__, checks, times_file, *overrides, "trainer.checkpoint_every=1")
    first, *later = json.loads(times_file.read_text())
    return Run(whole, Measured(first, 0), Measured(statistics.median(later), 0))


def _train(is_checked: bool, times_file: Path) -> None:
    from harness.cli.main import console
    from harness.system.process import load_torch

    load_torch()  # before anything else imports it, as in a real run
    from harness.checks.train_state import inspect_train_state
    from harness.engine.loop import Engine

    check_and_save = Engine.check_and_save
    save_seconds = []

    def timed_save(engine: Engine) -> None:
        began = time.perf_counter()
        check_and_save(engine)
        save_seconds.append(time.perf_counter() - began)
        times_file.write_text(json.dumps(save_seconds))

    def once_loaded(*arguments: Any) -> Any:
        # Loading holds the weights and their file at once, a peak that would hide any later one.
        with suppress(OSError):  # only Linux can be told to forget a peak
            Path("/proc/self/clear_refs").write_text("5")
        return inspect_train_state(*arguments)

    with ExitStack() as patches:
        patches.enter_context(patch.object(Engine, "check_and_save", timed_save))
        patches.enter_context(patch("harness.run.components.inspect_train_state", once_loaded))
        if not is_checked:
            _leave_out_the_checks(patches)
        console()


def _leave_out_the_checks(patches: ExitStack) -> None:
    """Each probe gives the answer that it would find, so that training stays the same."""
    answers = {
        "harness.checks.probes.trial": nullcontext(),
        "harness.checks.probes.has_auxiliary_loss": False,
        "harness.checks.probes.can_skip_unlabelled": True,
        "harness.checks.probes.keeps_packed_rows_apart": True,
        "harness.checks.probes.find_counters": None,
        "harness.checks.probes.check_repeatable": True,
        "harness.run.training.preflight": None,
    }
    for name, answer in answers.items():
        patches.enter_context(patch(name, return_value=answer))


if __name__ == "__main__":
    _train(is_checked=sys.argv.pop(1) == "checked", times_file=Path(sys.argv.pop(1)))
