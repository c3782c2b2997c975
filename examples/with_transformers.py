"""A schedule in transformers' Trainer: train for 60 steps, then again from the checkpoint at 30."""

import torch
import transformers

from harness import ScheduledLR
from harness.schedules import WSD


class ShowRate(transformers.TrainerCallback):
    """Prints the rate of each update."""

    def on_pre_optimizer_step(self, args, state, control, optimizer, **_):
        print("lr", state.global_step, optimizer.param_groups[0]["lr"])


def train(checkpoint=None):
    """Train a tiny GPT-2 on random tokens, from the start or from a checkpoint."""
    config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1)
    model = transformers.GPT2LMHeadModel(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = ScheduledLR(optimizer, WSD(warmup_steps=10), duration=60)
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments("trainer", max_steps=60, save_steps=30, disable_tqdm=True),
        train_dataset=[{"input_ids": row, "labels": row} for row in torch.randint(8, (80, 5))],
        optimizers=(optimizer, scheduler),
        callbacks=[ShowRate()],
    )
    trainer.train(checkpoint)


train()
train("trainer/checkpoint-30")
