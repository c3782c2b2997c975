"""Untried runs that overrides describe, on top of the first fitted run's config."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from harness.advice.forecast.doubts import other_settings
from harness.advice.forecast.forecaster import Forecast, Forecaster
from harness.advice.forecast.optimum import nearest_option
from harness.advice.forecast.sources import warmup_of
from harness.clock import Clock, NeedsData
from harness.config.app import App
from harness.config.overrides import key_of
from harness.config.plan import Plan
from harness.errors import InputError
from harness.schedules.rates_file import write_rates
from harness.store.folder import check_output
from harness.store.schema import Config, Launch
from harness.system.process import working_in
from harness.system.shell import short_path

MAX_CANDIDATES = 64


class Candidates:
    """Runs of `harness.fit` have no config to build on, so they count as logs."""

    def __init__(
        self, forecaster: Forecaster, flags: Mapping[str, str | None], overrides: Sequence[str]
    ) -> None:
        self.forecaster, self.overrides = forecaster, overrides
        entries = (run.entry for run in forecaster.runs if run.entry)
        self.first = next((entry for entry in entries if "_target_" in entry.config["model"]), None)
        self.launch = self.first.launch if self.first else Launch()
        self.app = App(flags, self.launch, to_run=False)
        points = self.app.points(overrides)
        if len(points) > MAX_CANDIDATES:
            raise InputError(
                "", f"at most {MAX_CANDIDATES} schedules can be ranked, not {len(points)}"
            )
        fixed = set(points[0]).intersection(*points)
        self.points = {" ".join(o for o in point if o not in fixed): point for point in points}

    def forecasts(self) -> dict[str, Forecast]:
        return {label or "forecast": self._forecast(point) for label, point in self.points.items()}

    def optimized(self, file: Path) -> tuple[dict[str, Forecast], list[str]]:
        """Write the best rates. Returns them and the nearest option, and how to train them."""
        plans = [self._plan(point) for point in self.points.values()]
        for key in ("trainer.duration", "optimizer.lr"):
            if len({o for point in self.points.values() for o in point if key_of(o) == key}) > 1:
                raise InputError(key, "takes one value with --optimize")
        plan, point = plans[0], next(iter(self.points.values()))
        check_output("--optimize", file, [own.config for own in plans])
        total, epoch = plan.frame.clock.total, plan.units.steps_per_epoch
        peak = plan.frame.peak if "optimizer.lr" in map(key_of, point) else None
        rates = np.array(self.forecaster.optimize(total, peak=peak).rates)
        write_rates(file, rates.tolist())
        kept = [o for o in point if not key_of(o).startswith(("scheduler", "optimizer.lr"))]
        near = [f"{key}={value}" for key, value in nearest_option(rates, warmup_of(rates)).items()]
        near += [f"scheduler.warmup_steps={warmup_of(rates)}", f"optimizer.lr={rates.max():.4g}"]
        found = {
            "optimised": self.forecaster.of_rates(rates, epoch),
            " ".join(near): self._forecast([*near, *kept]),
        }
        return found, self._to_train(
            [*kept, "scheduler=explicit", f"scheduler.file={short_path(file)}"], total
        )

    def _to_train(self, overrides: list[str], total: int) -> list[str]:
        own = [
            *overrides,
            *[f"trainer.duration={total}"] * ("trainer.duration" not in map(key_of, overrides)),
        ]
        dropped = (
            "scheduler",
            "optimizer.lr",
            "pilot",
            "sweep.",
            "trainer.stop_at",
            *map(key_of, own),
        )
        typed = [
            o
            for o in self.launch.overrides
            if not key_of(o).startswith(dropped) and o != "experiment=forecast_pilots"
        ]
        flags = [argument for argument in self.launch.command if argument.startswith("--config")]
        # An experiment may set a peak, or be a sweep.
        alone = ["optimizer.lr=null", "--run"] * ("experiment" in map(key_of, typed))
        return [*typed, *own, *alone, *flags]

    def _forecast(self, point: Sequence[str]) -> Forecast:
        plan = self._plan(point)
        scheduler = plan.scheduler()
        return self.forecaster.of_curve(
            plan.schedule, scheduler.curve, scheduler.clock.total, plan.units.steps_per_epoch
        )

    def _plan(self, point: Sequence[str]) -> Plan:
        keys = set(map(key_of, point))
        if not self.first:
            config = self.app.job(self.app.compose(point)).config
            has_data = any(key.partition(".")[0] == "data" for key in keys)
            plan = Plan(config, None if has_data else Clock(), keys)
        else:
            config = self.app.amend(self.first.config, point)
            for key, values in other_settings(self.first.config, config).items():
                raise InputError(
                    key,
                    f"is {values} in the fitted runs and here. A forecast is of another "
                    "schedule or length, on the same model and data",
                )
            plan = Plan(config, self._units, keys)
        try:
            plan.scheduler()
        except NeedsData as error:
            raise InputError(
                error.key, "the data's size is not known here: count in updates"
            ) from error
        return plan

    @cached_property
    def _units(self) -> Clock:
        """The data's size, if it can be had without building a dataset of the user's."""
        config: Config = self.first.config if self.first else {}
        if not config["data"]["_target_"].endswith("Datasets"):
            with suppress(InputError), working_in(self.launch.cwd):
                return Plan(config).units
        epoch = next(
            (run.steps_per_epoch for run in self.forecaster.runs if run.steps_per_epoch), None
        )
        size, tokens = (config["data"].get(key) for key in ("batch_size", "tokens_per_example"))
        return replace(Clock(), steps_per_epoch=epoch, batch_size=size, tokens_per_example=tokens)
