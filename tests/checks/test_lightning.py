"""A `LightningModule` as the model is refused, with lines that train it as Lightning would."""

import shlex
import textwrap
from pathlib import Path

import pytest

from tests.support import column, last, own

MODULE = """
import lightning, torch

class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch, batch_index):
        return self.scale.square()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)
"""


def test_the_lines_that_are_offered_train_with_the_modules_optimizer_and_loss(cli):
    Path("lit_module.py").write_text(MODULE)
    data = [override for override in own(duration=3) if not override.startswith("optimizer")]
    model = ["model=custom", "model._target_=lit_module.Lit", "task=regression"]
    said = cli(*data, *model, status=2).err
    assert "nothing calls its configure_optimizers or its training_step" in said

    _, *code, _, overrides = said.splitlines()
    Path("from_lightning.py").write_text(textwrap.dedent("\n".join(code)))
    cli(*data, "model=custom", *shlex.split(overrides), "hydra.run.dir=run")
    # The scale falls by 0.1 * 2, and then by 0.1 * (0.5 * 2 + 1.6).
    assert column("run", "loss") == pytest.approx([1, 0.8**2, 0.54**2])
    assert last("run")["config"]["optimizer"]["_target_"] == "torch.optim.SGD"
