"""Look at a run's model before any training: its size, and its validation scores."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from harness.engine.hook import Hook
from harness.store.documents import write_json

if TYPE_CHECKING:
    from torch import nn

    from harness.engine.loop import Engine

FILE_NAME = "inspection.json"


@dataclass(frozen=True)
class Untrained:
    """What is known of a model before it trains."""

    parameters: int
    body_parameters: int
    """The parameters outside the embeddings, of which a language model's head counts as one."""
    has_embeddings: bool
    optimizer: str
    """The name of the optimizer's class."""
    metrics: dict[str, float]


class Inspection(Hook):
    """A hook that writes what it sees into the run's folder, and ends the run before it trains."""

    def on_fit_start(self, engine: Engine) -> None:
        metrics = engine.validate()
        parameters = sum(parameter.numel() for parameter in engine.model.parameters())
        embedding_parameters = _count_embedding_parameters(engine.model)
        untrained = Untrained(
            parameters=parameters,
            body_parameters=parameters - embedding_parameters or parameters,
            has_embeddings=embedding_parameters > 0,
            optimizer=type(engine.optimizer).__name__,
            metrics={name: value for name, value in metrics.items() if math.isfinite(value)},
        )
        engine.world.run_on_rank0(lambda: write_json(engine.folder / FILE_NAME, asdict(untrained)))
        engine.stop_early()


def _count_embedding_parameters(model: nn.Module) -> int:
    """Count the tables of `nn.Embedding`, and a last linear layer with an output for each row."""
    from torch import nn

    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    parameters = {table.weight for table in tables}
    linear_layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    vocabulary_sizes = {table.num_embeddings for table in tables}
    if linear_layers and linear_layers[-1].out_features in vocabulary_sizes:
        parameters.update(linear_layers[-1].parameters())
    return sum(parameter.numel() for parameter in parameters)
