"""The kinds of work that `tune` is measured on, each sized for one CPU core."""

from __future__ import annotations

import csv
import gzip
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
HEADLINE_TOKENS = 16

Schedule = tuple[str, ...]
"""The overrides that give a schedule its shape and its warmup."""

SHAPES: dict[str, Schedule] = {
    "wsd 10% 50%": ("scheduler=wsd", "scheduler.warmup_steps=10%", "scheduler.cooldown_steps=50%"),
    "wsd 5% 20%": ("scheduler=wsd", "scheduler.warmup_steps=5%", "scheduler.cooldown_steps=20%"),
    "cosine 10%": ("scheduler=cosine", "scheduler.warmup_steps=10%"),
    "linear 20%": ("scheduler=linear", "scheduler.warmup_steps=20%"),
}
USUAL_SHAPE = SHAPES["wsd 10% 50%"]
"""That of `tune`'s trials. Its rivals get it too, so that they lose only by their peaks."""


@dataclass(frozen=True)
class Work:
    """A run to be tuned. Its paths are relative to the study's folder."""

    overrides: str
    updates: int
    default_rate: float
    lowest_peak: float
    """The grid has six peaks from this one up, a factor of two apart."""
    is_costly: bool = False
    """Whether its grid has only one shape, and it is tuned from only one far start."""

    def arguments(self, updates: int | None = None) -> list[str]:
        """Return the run's overrides, at its own length or at another."""
        length = f"trainer.duration={updates or self.updates}"
        quiet = ["trainer.eval_every=null", "hooks.progress=null", "hooks.tensorboard=null"]
        return [*self.overrides.split(), length, "trainer.threads=1", *quiet]


_TEXT = (
    "data=text data.path=shakespeare.txt model.depth=2 data.batch_size=16 data.context=32 "
    "data.val_fraction=0.02"
)
_PLAIN_ADAMW = "trainer.grad_clip=null optimizer.decay_norms_and_biases=true"
_HEADLINES = "{_target_:scripts.tune_study.works.headlines,start:%d,stop:%d}"

WORKS = {
    "gpt": Work(f"{_TEXT} model.width=64", updates=960, default_rate=0.003, lowest_peak=0.0015),
    "mlp": Work(
        "model=mlp optimizer=sgd data=arrays data.path=cifar-20000.npz data.val_fraction=0",
        updates=1200,
        default_rate=0.05,
        lowest_peak=0.0015625,
    ),
    "default": Work("data.val_fraction=0", updates=600, default_rate=0.003, lowest_peak=0.00075),
    "resnet18": Work(
        "model=timm optimizer=adamw data=arrays data.path=cifar-4000.npz data.val_fraction=0 "
        f"data.batch_size=16 {_PLAIN_ADAMW}",
        updates=160,
        default_rate=0.003,
        lowest_peak=0.0004,
        is_costly=True,
    ),
    "lora": Work(
        f"model=huggingface model.name={ENCODER} model.head=classification model.lora.r=8 "
        f"optimizer=adamw data=dataset data.train={_HEADLINES % (400, 7600)} "
        f"data.val={_HEADLINES % (0, 400)} data.val_fraction=0 data.num_classes=4 "
        f"data.batch_size=8 {_PLAIN_ADAMW}",
        updates=200,
        default_rate=0.0002,
        lowest_peak=0.0004,
        is_costly=True,
    ),
    # The next two played no part in choosing the rule.
    "convnet": Work(
        "model=resnet model.depth=8 model.width=8 optimizer=sgd optimizer.nesterov=true "
        "optimizer.weight_decay=0.0005 data=arrays data.path=fashion.npz data.val_fraction=0 "
        "data.batch_size=32",
        updates=640,
        default_rate=0.05,
        lowest_peak=0.0125,
    ),
    "code": Work(
        "data=text data.path=code-alpaca-2k.json model.width=48 model.depth=3 model.norm=post "
        "optimizer=adam data.batch_size=8 data.context=32 data.val_fraction=0.03",
        updates=800,
        default_rate=0.003,
        lowest_peak=0.00075,
    ),
}
WIDE_GPT = Work(
    f"{_TEXT} model.width=256",
    updates=600,
    default_rate=0.003,
    lowest_peak=0.000375,
    is_costly=True,
)


def headlines(start: int, stop: int) -> list[dict[str, Any]]:
    """Return some rows of AG News, as their titles' tokens and their topics."""
    return _all_headlines()[start:stop]


@cache
def _all_headlines() -> list[dict[str, Any]]:
    import torch
    from transformers import AutoTokenizer

    with Path("ag-news.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    topics = sorted({row["topic"] for row in rows})
    tokens = AutoTokenizer.from_pretrained(ENCODER)(
        [row["title"] for row in rows],
        max_length=HEADLINE_TOKENS,
        padding="max_length",
        truncation=True,
        return_tensors="pt",
    )
    examples = []
    for index, row in enumerate(rows):
        examples.append(
            {
                "input_ids": tokens["input_ids"][index],
                "attention_mask": tokens["attention_mask"][index],
                "labels": torch.tensor(topics.index(row["topic"])),
            }
        )
    return examples


def write_subsets() -> None:
    """Cut the images down to the sets that the works name. Their test sets validate."""
    with np.load("cifar10.npz") as cifar:
        arrays = dict(cifar)
    for train_size, test_size in ((20000, 2000), (4000, 600)):
        sizes = {"train": train_size, "test": test_size}
        subset: dict[str, Any] = {}
        for name in ("x_train", "y_train", "x_test", "y_test"):
            subset[name] = arrays[name][: sizes[name[2:]]]
        np.savez(f"cifar-{train_size}.npz", **subset)

    fashion: dict[str, Any] = {}
    for split, prefix, size in (("train", "train", 20000), ("test", "t10k", 2000)):
        images = _read_idx(f"{prefix}-images-idx3-ubyte.gz", header_bytes=16)
        fashion[f"x_{split}"] = images.reshape(-1, 28, 28, 1)[:size, ::2, ::2]
        fashion[f"y_{split}"] = _read_idx(f"{prefix}-labels-idx1-ubyte.gz", header_bytes=8)[:size]
    np.savez("fashion.npz", **fashion)


def _read_idx(name: str, header_bytes: int) -> np.ndarray[Any, Any]:
    return np.frombuffer(gzip.decompress(Path(name).read_bytes()), np.uint8, offset=header_bytes)
