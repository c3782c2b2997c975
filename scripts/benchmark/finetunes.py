"""The benchmark's parts on pretrained models, which are downloaded, and on token shards."""

from __future__ import annotations

import json
import os
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from scripts.benchmark.timing import HARNESS, LEAVE_AT_FIRST_UPDATE, measure, race

PEERS = ["-m", "scripts.benchmark.finetune_peers"]
WORDS = ("the", "of", "and", "to", "in", "is", "that", "it", "was", "for", "on", "are", "as")
UPDATES = 10
UNTIMED_UPDATES = 2


def finetunes(folder: Path, rounds: int) -> None:
    """Time an update of two fine-tunes, against the libraries' own ways of running them."""
    rng = np.random.default_rng(0)
    _race_timm(folder / "images", rounds, rng)
    _race_lora(folder, rounds, rng)


def _race_timm(images: Path, rounds: int, rng: np.random.Generator) -> None:
    for i in range(660):
        split = "train" if i < 640 else "val"
        class_folder = images / split / str(i % 10)
        class_folder.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(256, size=(32, 32, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(class_folder / f"{i}.jpg")
    overrides = ["model=timm", "data=image_folder", f"data.path={images}", "data.image_size=64"]
    overrides += ["optimizer.lr=1e-3", f"trainer.duration={UPDATES}"]
    run = partial(measure, skip=UNTIMED_UPDATES)
    contenders = {
        "harness": partial(run, *HARNESS, *overrides),
        "plain timm loop": partial(run, *PEERS, "timm_loop", images, UPDATES),
    }
    race("Pretrained ResNet-18, an update", contenders, rounds)


def _race_lora(folder: Path, rounds: int, rng: np.random.Generator) -> None:
    train = folder / "train.jsonl"
    val = folder / "val.jsonl"
    _write_rows(train, 200, rng)
    _write_rows(val, 8, rng)
    overrides = ["data=jsonl", f"data.path={train}", f"data.val_path={val}"]
    overrides += ["model.lora.r=8", f"trainer.duration={UPDATES}"]
    run = partial(measure, skip=UNTIMED_UPDATES)
    contenders = {
        "harness": partial(run, *HARNESS, *overrides),
        "transformers' Trainer": partial(run, *PEERS, "trainer_lora", train, UPDATES),
    }
    race("distilgpt2 with LoRA, an update", contenders, rounds)


def _write_rows(file: Path, count: int, rng: np.random.Generator) -> None:
    """Write prompts and completions of random words."""

    def words() -> str:
        return "".join(f" {word}" for word in rng.choice(WORDS, rng.integers(8, 40)))

    rows = [json.dumps({"prompt": words(), "completion": words()}) for _ in range(count)]
    file.write_text("\n".join(rows))


def shards(folder: Path, rounds: int) -> None:
    """Time the start of a run on one shard of tokens, and on a hundred."""
    tokens = np.random.default_rng(0).integers(256, size=10**7, dtype=np.uint16)
    contenders = {}
    for name, copies in (("20 MB", 1), ("2 GB", 100)):
        shard_folder = folder / f"shards{copies}"
        shard_folder.mkdir()
        for i in range(copies):
            tokens.tofile(shard_folder / f"{i}.bin")
        data = ["data=tokens", f"data.path={shard_folder}", "data.dtype=uint16"]
        data += ["data.vocab_size=256", "data.context=64"]
        contenders[name] = partial(measure, *HARNESS, *data, LEAVE_AT_FIRST_UPDATE)
    os.sync()  # or the first run would wait for these writes when it syncs its own
    race("Token shards, to the first update", contenders, rounds)
