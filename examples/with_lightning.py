"""A schedule in Lightning: train to step 30 of 60, then resume from the checkpoint."""

import lightning as L
import torch

from harness import ScheduledLR
from harness.schedules import WSD


class Module(L.LightningModule):
    """A linear layer that prints the rate of each update."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        print("lr", self.global_step, self.optimizers().param_groups[0]["lr"])
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        scheduler = ScheduledLR(optimizer, WSD(warmup_steps=10), duration=60)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


loader = torch.utils.data.DataLoader(torch.randn(10, 4))
first = L.Trainer(max_steps=30, devices=1, enable_progress_bar=False)
first.fit(Module(), loader)
first.save_checkpoint("half.ckpt")

second = L.Trainer(max_steps=60, devices=1, enable_progress_bar=False)
second.fit(Module(), loader, ckpt_path="half.ckpt")
