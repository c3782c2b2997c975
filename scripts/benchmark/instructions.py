"""The benchmark's part on instructions, whose rows differ widely in length.

Every contender has the same rows in each update or, grouped by length, as many tokens.
Run as a module, this is transformers' Trainer in one of its ways.
"""

from __future__ import annotations

import argparse
import json
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from scripts.benchmark.timing import HARNESS, measure, race, write_stamps

Example = dict[str, list[int]]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH_SIZE = 8
UPDATES = 4
UNTIMED_UPDATES = 1
RANK = 8
WAYS = {
    "tutorial": "Trainer, padding each batch",
    "grouped": "Trainer, rows grouped by length",
    "flattened": "Trainer, DataCollatorWithFlattening",
}


def instructions(folder: Path, rounds: int, rows: Path | None) -> None:
    """Time an update of LoRA on the Alpaca rows in the JSON file `rows`."""
    if rows is None:
        print("instructions: skipped, since it needs --alpaca FILE", file=sys.stderr)
        return
    train = rows.absolute()
    val = folder / "one_row.json"
    val.write_text(json.dumps([{"instruction": "Say hello.", "output": "Hello."}]))
    overrides = ["data=jsonl", f"data.path={train}", f"data.val_path={val}", f"model.name={MODEL}"]
    overrides += [f"model.lora.r={RANK}", f"data.batch_size={BATCH_SIZE}"]
    run = partial(measure, skip=UNTIMED_UPDATES)
    contenders = {"harness": partial(run, *HARNESS, *overrides, f"trainer.duration={UPDATES}")}
    for way, name in WAYS.items():
        contenders[name] = partial(run, "-m", "scripts.benchmark.instructions", way, train)
    race("SmolLM2-135M with LoRA on instructions, an update", contenders, rounds)


def tokenize(row: dict[str, str], tokenizer: Any) -> Example:
    """Return an instruction's ids, and labels for its answer alone."""
    request = "\n\n".join(filter(None, [row["instruction"], row.get("input")]))
    chat = [{"role": "user", "content": request}, {"role": "assistant", "content": row["output"]}]
    prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"]
    ids = tokenizer.apply_chat_template(chat)["input_ids"]
    return {"input_ids": ids, "labels": [-100] * len(prompt) + ids[len(prompt) :]}


def alike_in_length(examples: list[Example], pool: list[Example]) -> list[Example]:
    """Replace each batch by the rows of `pool` that are nearest to its mean length.

    That is `group_by_length` at its best: as many tokens, and next to no padding.
    """
    lengths = np.array([len(example["labels"]) for example in pool])
    grouped = []
    for start in range(0, len(examples), BATCH_SIZE):
        batch = examples[start : start + BATCH_SIZE]
        mean = np.mean([len(example["labels"]) for example in batch])
        grouped += [pool[index] for index in np.argsort(abs(lengths - mean))[:BATCH_SIZE]]
    return grouped


def train(way: str, file: Path) -> None:
    """Train on the rows of the harness's first updates, and leave the time at which each ended."""
    import peft
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    rows = json.loads(file.read_bytes())
    order = np.random.default_rng([0, 0, 0]).permutation(len(rows))[: UPDATES * BATCH_SIZE]
    examples = [tokenize(rows[index], tokenizer) for index in order]
    if way == "grouped":
        examples = alike_in_length(examples, [tokenize(row, tokenizer) for row in rows])
    collate = transformers.DataCollatorForSeq2Seq(tokenizer)
    if way == "flattened":
        collate = transformers.DataCollatorWithFlattening()
    stamps: list[float] = []

    class Stamp(transformers.TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, *_: Any, **__: Any) -> None:
            stamps.append(time.perf_counter())

    settings = transformers.TrainingArguments(
        "out",
        max_steps=UPDATES,
        per_device_train_batch_size=BATCH_SIZE,
        train_sampling_strategy="sequential",
        learning_rate=2e-4,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, use_cache=False
    )
    model = peft.get_peft_model(model, peft.LoraConfig(r=RANK, lora_alpha=RANK))
    transformers.Trainer(model, settings, collate, examples, callbacks=[Stamp()]).train()
    write_stamps(stamps)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("way", choices=WAYS)
    parser.add_argument("file", type=Path)
    args = parser.parse_args()
    train(args.way, args.file)
