"""A dataset and a model of your own: plain PyTorch, with nothing from the harness."""

import torch
from torch import Tensor, nn


class Waves(torch.utils.data.Dataset[tuple[Tensor, Tensor]]):
    """y = sin(3x), with fresh noise on x each time that an example is read."""

    def __init__(self, size: int, noise: float = 0.0) -> None:
        self.x = torch.linspace(-1, 1, size)[:, None]
        self.noise = noise

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        x = self.x[index]
        return x + self.noise * torch.randn(1), torch.sin(3 * x)


class Net(nn.Sequential):
    """A network with one hidden layer."""

    def __init__(self, width: int = 32) -> None:
        super().__init__(nn.Linear(1, width), nn.Tanh(), nn.Linear(width, 1))
