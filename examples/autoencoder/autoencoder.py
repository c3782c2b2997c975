"""An autoencoder of the shipped digits, with a discriminator that joins in late."""

import torch
from torch import Tensor, nn
from torch.nn.functional import l1_loss, relu

import harness

Batch = tuple[Tensor, Tensor]


class Autoencoder(nn.Sequential):
    """Squeezes an image of 8 by 8 pixels through a few numbers."""

    def __init__(self, latent: int = 8) -> None:
        encoder = [nn.Flatten(), nn.Linear(64, 128), nn.SiLU(), nn.Linear(128, latent)]
        decoder = [nn.Linear(latent, 128), nn.SiLU(), nn.Linear(128, 64)]
        super().__init__(*encoder, *decoder, nn.Unflatten(1, (1, 8, 8)))


class Adversarial(harness.Task):
    """A reconstruction loss, and from update `start` on a hinge loss against a discriminator."""

    def __init__(self, start: int, weight: float = 0.02) -> None:
        self.start = start
        self.weight = weight
        self.discriminator = nn.Sequential(
            nn.Flatten(), nn.Linear(64, 64), nn.LeakyReLU(0.2), nn.Linear(64, 1)
        )

    def loss(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        images, _ = batch
        rebuilt = model(images)
        error = l1_loss(rebuilt, images)
        if self.engine_step < self.start:
            return {"loss": error, "error": error}
        return {"loss": error - self.weight * self.discriminator(rebuilt).mean(), "error": error}

    def discriminator_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        images, _ = batch
        with torch.no_grad():
            rebuilt = model(images)
        return (relu(1 - self.discriminator(images)) + relu(1 + self.discriminator(rebuilt))).mean()


class Decoded(harness.Hook):
    """Logs what the decoder makes of some random codes, after each evaluation."""

    reports_only = True

    def on_eval_end(self, engine: harness.Engine, metrics: dict[str, float]) -> None:
        with engine.evaluating() as model:
            _, _, _, to_latent, *decoder = model.children()
            codes = torch.randn(16, to_latent.out_features, device=engine.world.device)
            engine.log_image("decoded", nn.Sequential(*decoder)(codes).sigmoid())
