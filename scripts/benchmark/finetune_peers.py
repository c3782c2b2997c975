"""Fine-tunes as timm's and transformers' tutorials write them, with the harness's settings."""

from __future__ import annotations

import argparse
import json
import time
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Sampler

from scripts.benchmark.timing import write_stamps

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WARMUP_SHARE = 0.1
MAX_GRAD_NORM = 1.0


def timm_loop(path: Path, updates: int, stamps: list[float]) -> None:
    """Fine-tune on the class folders in `path`'s train/ and val/, and print the accuracy."""
    import timm
    from timm.optim import create_optimizer_v2
    from torchvision.datasets import ImageFolder

    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10).to(DEVICE)
    settings = timm.data.resolve_data_config({"img_size": 64, "crop_pct": 1.0}, model=model)
    transform = timm.data.create_transform(**settings)
    train = ImageFolder(path / "train", transform)
    val = ImageFolder(path / "val", transform)
    optimizer = create_optimizer_v2(model, "adamw", lr=1e-3, weight_decay=0.01)
    warmup = max(1, round(updates * WARMUP_SHARE))
    phases = [
        lr_scheduler.LambdaLR(optimizer, lambda update: (update + 1) / warmup),
        lr_scheduler.CosineAnnealingLR(optimizer, updates - warmup),
    ]
    scheduler = lr_scheduler.SequentialLR(optimizer, phases, [warmup])
    endless_batches = chain.from_iterable(repeat(DataLoader(train, 64, shuffle=True)))
    for x, y in islice(endless_batches, updates):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x.to(DEVICE)), y.to(DEVICE))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
        optimizer.step()
        scheduler.step()
        loss.item()
        stamps.append(time.perf_counter())
    model.eval()
    correct = 0
    with torch.no_grad():
        for x, y in DataLoader(val, 64):
            predicted = model(x.to(DEVICE)).argmax(1).cpu()
            correct += int((predicted == y).sum())
    print("accuracy", correct / len(val))


def trainer_lora(path: Path, updates: int, stamps: list[float]) -> None:
    """Fine-tune on prompts and completions, in the harness's batches so that the work is equal."""
    import peft
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.pad_token = tokenizer.eos_token
    rows = []
    for row in map(json.loads, path.read_text().splitlines()):
        prompt = tokenizer(row["prompt"]).input_ids
        completion = [*tokenizer(row["completion"]).input_ids, tokenizer.eos_token_id]
        rows.append({"input_ids": prompt + completion, "labels": [-100] * len(prompt) + completion})
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    adapter = peft.LoraConfig(r=8, lora_alpha=8, task_type="CAUSAL_LM", fan_in_fan_out=True)

    class Stamp(transformers.TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, *_: Any, **__: Any) -> None:
            stamps.append(time.perf_counter())

    class InOrder(transformers.Trainer):  # type: ignore[misc]
        def _get_train_sampler(self, *_: Any) -> Sampler[int] | list[int]:
            return list(map(int, np.random.default_rng([0, 0, 0]).permutation(len(rows))))

    settings = transformers.TrainingArguments(
        "out",
        max_steps=updates,
        per_device_train_batch_size=8,
        learning_rate=2e-4,
        lr_scheduler_type="cosine",
        weight_decay=0.01,
        warmup_steps=WARMUP_SHARE,
        max_grad_norm=MAX_GRAD_NORM,
        report_to=[],
    )
    collate = transformers.DataCollatorForSeq2Seq(tokenizer)
    model = peft.get_peft_model(model, adapter)
    InOrder(model, settings, collate, rows, callbacks=[Stamp()]).train()


def main() -> None:
    """Run one peer, and leave the times of its updates in the working directory."""
    peers = {"timm_loop": timm_loop, "trainer_lora": trainer_lora}
    parser = argparse.ArgumentParser()
    parser.add_argument("peer", choices=peers)
    parser.add_argument("path", type=Path)
    parser.add_argument("updates", type=int)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    stamps: list[float] = []
    peers[args.peer](args.path, args.updates, stamps)
    write_stamps(stamps)


if __name__ == "__main__":
    main()
