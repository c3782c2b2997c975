"""The benchmark's parts on pretrained models, which are downloaded, and on token shards."""

from __future__ import annotations

import json
import os
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from scripts.benchmark.timing import HARNESS, measure, race

PEERS = ["-m", "scripts.benchmark.finetune_peers"]
WORDS = ("the", "of", "and", "to", "in", "is", "that", "it", "was", "for", "on", "are", "as")


def finetunes(folder: Path, rounds: int) -> None:
    rng = np.random.default_rng(0)
    for i in range(660):
        (own := folder / "images" / ("train" if i < 640 else "val") / str(i % 10)).mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(rng.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(own / f"{i}.jpg")
    vision = [
        "model=timm",
        "data=image_folder",
        f"data.path={folder / 'images'}",
        "data.image_size=64",
    ]
    contenders = {
        "harness": partial(
            measure, *HARNESS, *vision, "optimizer.lr=1e-3", "trainer.duration=10", skip=2
        ),
        "plain timm loop": partial(measure, *PEERS, "timm_loop", folder / "images", 10, skip=2),
    }
    race("Pretrained ResNet-18, an update", contenders, rounds)

    def words() -> str:
        return "".join(f" {word}" for word in rng.choice(WORDS, rng.integers(8, 40)))

    for name, count in (("train", 200), ("val", 8)):
        rows = (json.dumps({"prompt": words(), "completion": words()}) for _ in range(count))
        (folder / f"{name}.jsonl").write_text("\n".join(rows))
    language = [
        "data=jsonl",
        f"data.path={folder / 'train.jsonl'}",
        f"data.val_path={folder / 'val.jsonl'}",
    ]
    contenders = {
        "harness": partial(
            measure, *HARNESS, *language, "model.lora.r=8", "trainer.duration=10", skip=2
        ),
        "transformers' Trainer": partial(
            measure, *PEERS, "trainer_lora", folder / "train.jsonl", 10, skip=2
        ),
    }
    race("distilgpt2 with LoRA, an update", contenders, rounds)


def shards(folder: Path, rounds: int) -> None:
    tokens, contenders = np.random.default_rng(0).integers(256, size=10**7, dtype=np.uint16), {}
    for name, copies in (("20 MB", 1), ("2 GB", 100)):
        (own := folder / f"shards{copies}").mkdir()
        for i in range(copies):
            tokens.tofile(own / f"{i}.bin")
        data = [
            "data=tokens",
            f"data.path={own}",
            "data.dtype=uint16",
            "data.vocab_size=256",
            "data.context=64",
        ]
        leave = "+hooks.leave._target_=scripts.benchmark.first_update.Leave"
        contenders[name] = partial(measure, *HARNESS, *data, leave)
    os.sync()  # or the first run would wait for these writes when it syncs its own
    race("Token shards, to the first update", contenders, rounds)
