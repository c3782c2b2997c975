"""Keep part of a model frozen for the first part of a run."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from harness.clock import Clock, Duration, parse
from harness.engine.hook import Hook
from harness.errors import InputError, check_list, join_names, prefix_keys

if TYPE_CHECKING:
    from torch import Tensor

    from harness.engine.loop import Engine

log = logging.getLogger(__name__)


class Thaw(Hook):
    """A hook that keeps some parameters frozen for the first part of a run.

    `match` lists patterns of their names. Without it, the hook freezes all that would be trained,
    except the model's head. `at` is the duration after which they begin to train.

    >>> hooks = {"thaw": Thaw(match=["conv1.*", "layer1.*"], at="2ep")}  # for harness.fit
    """

    def __init__(self, match: str | Sequence[str] | None = None, at: Duration = "20%") -> None:
        if not (match is None or isinstance(match, str)):
            match = check_list("match", match)
        self.match = match
        self.at = at
        _, unit = parse("at", at)
        self.shareable = unit != "%"  # a share depends on the run's length
        self._thaw_step = 0
        self._frozen_names: list[str] | None = None
        """The parameters that wait for the thaw. None until they are chosen."""

    def thaws_at(self, clock: Clock) -> int:
        """Return the first update that trains the frozen parameters."""
        step = clock.steps("at", self.at, at_least=1)
        if step > clock.total:
            log.warning("the thaw, at update %s, comes after the run's end", f"{step:,}")
        return step

    def on_fit_start(self, engine: Engine) -> None:
        name = next(name for name, hook in engine.hooks.items() if hook is self)
        with prefix_keys(f"hooks.{name}"):
            self._thaw_step = self.thaws_at(engine.clock)
            if self._frozen_names is None:  # on resume they are frozen or thawed already
                self._freeze(engine)

    def on_step_start(self, engine: Engine) -> None:
        if self._frozen_names and engine.step >= self._thaw_step:
            named = engine.train_state.parameters()
            for name in self._frozen_names:
                named[name].requires_grad = True
            self._frozen_names = []

    def state_dict(self) -> dict[str, Any]:
        return {"waiting": self._frozen_names}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._frozen_names = state["waiting"]

    def _freeze(self, engine: Engine) -> None:
        chosen = self._choose_parameters(engine)
        for parameter in chosen:
            parameter.requires_grad = False
        named = engine.train_state.parameters()
        self._frozen_names = [name for name, parameter in named.items() if parameter in chosen]
        log.info(
            "frozen until update %s: %s parameters, in %s",
            f"{self._thaw_step:,}",
            f"{sum(parameter.numel() for parameter in chosen):,}",
            join_names(self._frozen_names, 2),
        )

    def _choose_parameters(self, engine: Engine) -> set[Tensor]:
        from harness.optim.groups import matching_parameters

        names = {parameter: name for name, parameter in engine.train_state.parameters().items()}
        trained = {parameter for parameter in names if parameter.requires_grad}
        if self.match is None:
            head = engine.task.engine_findings.head or ()
            body = {p for name, p in engine.model.named_parameters() if name not in head}
            chosen = trained & body
        else:
            patterns = [self.match] if isinstance(self.match, str) else self.match
            aliases = engine.train_state.parameters(aliases=True)
            chosen = set()
            for pattern in patterns:
                chosen.update(matching_parameters(str(pattern), names, aliases))

        if trained <= chosen:
            cause = "leaves nothing to train before the thaw. Name fewer parameters"
            raise InputError("match", cause)
        if not chosen:
            raise InputError("match", "is required, since the model is all head")
        return chosen
