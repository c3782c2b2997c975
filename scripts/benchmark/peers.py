"""The peers, each written as its own tutorials teach it. One process runs one of them."""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from contextlib import nullcontext
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch.utils.data import DataLoader, Dataset, TensorDataset

from harness.models import MLP, ResNet
from scripts.benchmark.timing import device, write_stamps

DEVICE = device()


class Pictures(Dataset[Any]):
    """Images that are read as torchvision's CIFAR10 reads them, with the recipe's transforms."""

    def __init__(self, images: Any, labels: Any) -> None:
        from torchvision import transforms

        self.images = images
        self.labels = labels
        self.transform = transforms.Compose(
            [
                transforms.ToPILImage(),
                transforms.RandomCrop(32, 4),
                transforms.RandomHorizontalFlip(),
                transforms.ToTensor(),
                transforms.Normalize((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)),
            ]
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Any:
        return self.transform(self.images[index]), self.labels[index]


class Work:
    """Some updates of a model on a file, with a time stamp after each.

    `tuned` is a peer at its best: channels-last, a fused optimizer, and no logs or progress bar.
    """

    def __init__(self, file: str, updates: int, workers: int, tuned: bool, bf16: bool) -> None:
        arrays = np.load(file)
        x = arrays["x_train"]
        y = arrays["y_train"]
        is_images = x.ndim == 4
        fused = True if tuned else None
        self.updates = updates
        self.tuned = tuned
        self.bf16 = bf16
        self.channels_last = tuned and is_images
        self.stamps: list[float] = []
        self.optimizer: torch.optim.Optimizer
        self.model: nn.Module
        if is_images:
            dataset: Dataset[Any] = Pictures(x, y)
            self.model = ResNet((3, 32, 32), 10).to(DEVICE)
            if self.channels_last:
                self.model.to(memory_format=torch.channels_last)
            self.optimizer = torch.optim.SGD(
                self.model.parameters(), 0.1, 0.9, weight_decay=1e-4, fused=fused
            )
        else:
            dataset = TensorDataset(torch.from_numpy(x), torch.from_numpy(y))
            self.model = MLP((64,), 10).to(DEVICE)
            self.optimizer = torch.optim.AdamW(self.model.parameters(), 3e-3, fused=fused)
        self.loader = DataLoader(
            dataset,
            batch_size=256 if is_images else 64,
            shuffle=True,
            num_workers=workers,
            pin_memory=DEVICE == "cuda",
        )
        self.scheduler = CosineAnnealingLR(self.optimizer, updates)

    def to_device(self, batch: Any, **_: Any) -> tuple[Tensor, Tensor]:
        """Return a batch on the device, in the model's memory format."""
        layout = torch.channels_last if self.channels_last else torch.preserve_format
        return batch[0].to(DEVICE, memory_format=layout), batch[1].to(DEVICE)

    def stamp(self) -> None:
        """Note the time, at the end of an update."""
        self.stamps.append(time.perf_counter())


def plain(work: Work) -> None:
    """Train in the loop of PyTorch's tutorials."""
    for batch in islice(work.loader, work.updates):
        x, y = work.to_device(batch)
        work.optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16) if work.bf16 else nullcontext():
            loss = F.cross_entropy(work.model(x), y)
        loss.backward()
        work.optimizer.step()
        work.scheduler.step()
        loss.item()
        work.stamp()


def bare(work: Work) -> None:
    """Train as fast as a loop can: on batches made beforehand, and with nothing but the step."""
    for x, y in [work.to_device(batch) for batch in islice(work.loader, work.updates)]:
        work.optimizer.zero_grad()
        F.cross_entropy(work.model(x), y).backward()
        work.optimizer.step()
        work.stamp()


def ignite(work: Work) -> None:
    """Train with Ignite's ready-made supervised trainer."""
    from ignite.engine import Events, create_supervised_trainer
    from ignite.handlers.param_scheduler import LRScheduler

    trainer = create_supervised_trainer(
        work.model, work.optimizer, F.cross_entropy, DEVICE, prepare_batch=work.to_device
    )
    trainer.add_event_handler(Events.ITERATION_STARTED, LRScheduler(work.scheduler))
    trainer.add_event_handler(Events.ITERATION_COMPLETED, work.stamp)
    trainer.run(work.loader, max_epochs=1, epoch_length=work.updates)


def lightning(work: Work) -> None:
    """Train with Lightning's `Trainer`."""
    import lightning as L

    class Module(L.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = work.model

        def training_step(self, batch: Any) -> Tensor:
            x, y = work.to_device(batch)
            loss = F.cross_entropy(self.model(x), y)
            if not work.tuned:
                self.log("loss", loss)
            return loss

        def on_train_batch_end(self, *_: Any) -> None:
            work.stamp()

        def configure_optimizers(self) -> Any:
            return [work.optimizer], [{"scheduler": work.scheduler, "interval": "step"}]

    L.Trainer(
        max_steps=work.updates,
        accelerator=DEVICE,
        devices=1,
        precision="bf16-mixed" if work.bf16 else None,
        barebones=work.tuned,
    ).fit(Module(), work.loader)


PEERS: dict[str, Callable[[Work], None]] = {
    "plain": plain,
    "bare": bare,
    "ignite": ignite,
    "lightning": lightning,
}


def main() -> None:
    """Run one peer, and leave the times of its updates in the working directory."""
    parser = argparse.ArgumentParser()
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("file")
    parser.add_argument("updates", type=int)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--tuned", action="store_true")
    parser.add_argument("--bf16", action="store_true")
    args = parser.parse_args()
    tuned = args.tuned or args.peer == "bare"
    work = Work(args.file, args.updates, args.workers, tuned, args.bf16)
    PEERS[args.peer](work)
    write_stamps(work.stamps)


if __name__ == "__main__":
    main()
