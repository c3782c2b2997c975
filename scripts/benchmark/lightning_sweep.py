"""The harness's default run as a Lightning program under Hydra, for sweeping with -m."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import hydra
import lightning as L
import numpy as np
import torch
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from harness.data import Digits
from harness.models import Transformer
from harness.schedules import WSD, Cosine, Schedule

UPDATES = 600


@dataclass
class Settings:
    """What a sweep may override. A `shape` makes the schedule WSD, in place of a cosine."""

    warmup: int = 20
    peak: float = 3e-3
    seed: int = 0
    shape: str | None = None
    final_ratio: float = 0.0
    quiet: bool = False


class Module(L.LightningModule):
    """The harness's default model, with AdamW and a schedule."""

    def __init__(self, schedule: Schedule, peak: float) -> None:
        super().__init__()
        self.peak = peak
        self.model = Transformer((1, 8, 8), 10)
        self.curve = schedule.bind(UPDATES)

    def training_step(self, batch: Any) -> torch.Tensor:
        loss = F.cross_entropy(self.model(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def validation_step(self, batch: Any) -> None:
        logits = self.model(batch[0])
        self.log("val_loss", F.cross_entropy(logits, batch[1]))
        self.log("val_accuracy", (logits.argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), self.peak)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, self.curve.at)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def loader(part: str) -> DataLoader[Any]:
    """Return the `train` or the `test` digits, standardised."""
    digits = np.load(Digits().file())
    x = (torch.from_numpy(digits[f"x_{part}"]).permute(0, 3, 1, 2) / 255 - 0.29) / 0.35
    y = torch.from_numpy(digits[f"y_{part}"]).long()
    return DataLoader(TensorDataset(x, y), batch_size=64, shuffle=part == "train")


@hydra.main(config_name="settings", version_base="1.3")
def main(settings: Settings) -> None:
    """Train one job, keeping its best and its last checkpoint as the harness does."""
    L.seed_everything(settings.seed)
    schedule: Schedule = Cosine(warmup_steps=settings.warmup)
    if settings.shape:
        schedule = WSD(
            warmup_steps=settings.warmup, shape=settings.shape, final_ratio=settings.final_ratio
        )
    best = ModelCheckpoint(monitor="val_accuracy", mode="max", save_last=True)
    folder = HydraConfig.get().runtime.output_dir
    trainer = L.Trainer(
        max_steps=UPDATES,
        devices=1,
        callbacks=[best],
        default_root_dir=folder,
        enable_progress_bar=not settings.quiet,
    )
    trainer.fit(Module(schedule, settings.peak), loader("train"), loader("test"))


if __name__ == "__main__":
    ConfigStore.instance().store("settings", Settings)
    main()
