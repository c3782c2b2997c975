"""Train pilots for a forecast with transformers' Trainer, and then the schedule that it chose.

python examples/trainer_pilots.py shakespeare.txt --steps 1000
python -m harness forecast trainer_pilots trainer.duration=2000 --optimize best.csv
python examples/trainer_pilots.py shakespeare.txt --steps 2000 --rates best.csv
"""

import argparse
from pathlib import Path

import torch
import transformers

from harness import ScheduledLR
from harness.schedules import Explicit

CONTEXT = 32
PEAK = 0.003


def read_rows(file):
    """Cut a text's bytes into rows, and hold out one in a hundred."""
    tokens = torch.tensor(list(file.read_bytes()))
    rows = tokens[: len(tokens) // CONTEXT * CONTEXT].view(-1, CONTEXT)
    rows = [{"input_ids": row, "labels": row} for row in rows]
    held_out = rows[::100]
    del rows[::100]
    return rows, held_out


def new_trainer(text_file, folder, steps, **schedule_arguments):
    """Return a Trainer of a small GPT-2. Every run begins with the same weights."""
    transformers.set_seed(0)
    config = transformers.GPT2Config(
        vocab_size=256, n_positions=CONTEXT, n_embd=64, n_layer=2, n_head=2, use_cache=False
    )
    config.update({"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0})
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        learning_rate=PEAK,
        warmup_steps=steps // 20,
        per_device_train_batch_size=16,
        per_device_eval_batch_size=256,
        # A forecast needs the rate every so often, and about 25 validation losses.
        logging_steps=0.01,
        eval_strategy="steps",
        eval_steps=0.04,
        save_strategy="no",
        disable_tqdm=True,
        **schedule_arguments,
    )
    rows, held_out = read_rows(text_file)
    model = transformers.GPT2LMHeadModel(config)
    return transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=held_out)


def train_pilots(text_file, steps):
    """Train three short runs that differ only in their schedule."""
    pilots = {
        "constant": {"lr_scheduler_type": "constant_with_warmup"},
        "cosine": {"lr_scheduler_type": "cosine"},
        "wsd": {
            "lr_scheduler_type": "warmup_stable_decay",
            "lr_scheduler_kwargs": {"num_decay_steps": steps // 5},
        },
    }
    for name, schedule_arguments in pilots.items():
        trainer = new_trainer(text_file, f"trainer_pilots/{name}", steps, **schedule_arguments)
        trainer.train()
        trainer.save_state()  # which writes trainer_state.json


def train_with_rates(text_file, steps, rates_file):
    """Train with the rates that `forecast --optimize` wrote."""
    trainer = new_trainer(text_file, "trainer_best", steps)
    trainer.create_optimizer()
    trainer.lr_scheduler = ScheduledLR(trainer.optimizer, Explicit(file=rates_file), steps)
    trainer.train()
    trainer.save_state()


def main(arguments=None):
    """Train the pilots or, given their forecast's rates, the long run."""
    parser = argparse.ArgumentParser()
    parser.add_argument("text_file", type=Path)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--rates", type=Path)
    args = parser.parse_args(arguments)
    if args.rates:
        train_with_rates(args.text_file, args.steps, args.rates)
    else:
        train_pilots(args.text_file, args.steps)


if __name__ == "__main__":
    main()
