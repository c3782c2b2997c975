"""Keep part of a model frozen for the first part of a run."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from harness.clock import Clock, Duration, parse
from harness.engine.hook import Hook
from harness.errors import InputError, check_list, join_names, prefix_keys

if TYPE_CHECKING:
    from harness.engine.loop import Engine

log = logging.getLogger(__name__)


class Thaw(Hook):
    """The parameters whose names fit `match` are frozen until `at` has passed.

    Without `match`, they are all that would be trained, but for the head.
    """

    def __init__(self, match: str | Sequence[str] | None = None, at: Duration = "20%") -> None:
        self.match = (
            match if match is None or isinstance(match, str) else check_list("match", match)
        )
        self.at = at
        self.shareable = parse("at", at)[1] != "%"
        self._waiting: list[str] | None = None

    def thaws_at(self, clock: Clock) -> int:
        step = clock.steps("at", self.at, at_least=1)
        if step > clock.total:
            log.warning("the thaw, at update %s, comes after the run's end", f"{step:,}")
        return step

    def on_fit_start(self, engine: Engine) -> None:
        name = next(name for name, hook in engine.hooks.items() if hook is self)
        with prefix_keys(f"hooks.{name}"):
            self._step = self.thaws_at(engine.clock)
            if self._waiting is None:
                self._waiting = self._chosen(engine)
                count = self._set(engine, trainable=False)
                log.info(
                    "frozen until update %s: %s parameters, in %s",
                    f"{self._step:,}",
                    f"{count:,}",
                    join_names(self._waiting, 2),
                )

    def on_step_start(self, engine: Engine) -> None:
        if self._waiting and engine.step >= self._step:
            self._set(engine, trainable=True)
            self._waiting = []

    def state_dict(self) -> dict[str, Any]:
        return {"waiting": self._waiting}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._waiting = state["waiting"]

    def _chosen(self, engine: Engine) -> list[str]:
        from harness.optim.groups import matching_parameters
        from harness.optim.layers import head_parameters

        names = {p: name for name, p in engine.train_state.parameters().items()}
        trained = {p for p in names if p.requires_grad}
        if self.match is None:
            chosen = trained.intersection(engine.model.parameters()) - head_parameters(engine.model)
        else:
            patterns = [self.match] if isinstance(self.match, str) else self.match
            aliases = engine.train_state.parameters(aliases=True)
            chosen = {
                p for pattern in patterns for p in matching_parameters(str(pattern), names, aliases)
            }
        if trained <= chosen:
            raise InputError(
                "match", "leaves nothing to train before the thaw. Name fewer parameters"
            )
        if not chosen:
            raise InputError("match", "is required, since the model is all head")
        return [name for p, name in names.items() if p in chosen]

    def _set(self, engine: Engine, trainable: bool) -> int:
        named = engine.train_state.parameters()
        return sum(named[name].requires_grad_(trainable).numel() for name in self._waiting or ())
