"""Make a request to `tune` of overrides, as the command line and `harness.tune` are given them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from harness.clock import seconds_in
from harness.config.overrides import is_hydra_key, key_of
from harness.errors import InputError
from harness.sweeps.changed_data import refuse_changed_data
from harness.sweeps.hydra_sweep import HydraSweep, is_search
from harness.sweeps.rank_queue import RankQueue
from harness.system.process import working_in
from harness.tuning.configured import ConfiguredSubject
from harness.tuning.outcome import TuneResult
from harness.tuning.tune import Request, run_tune

_CHOSEN_KEYS = ("scheduler", "optimizer.lr")


def tune_config(
    sweep: HydraSweep,
    ranks: RankQueue | None,
    *,
    budget: float,
    proxy: Sequence[str],
    trains: bool,
    changes: Sequence[str] = (),
) -> TuneResult:
    """Tune the run that the sweep's overrides describe. `changes` are the overrides of a resume."""
    _refuse_a_sweep(sweep)
    _check_proxy(proxy)
    with working_in(sweep.launch.cwd):
        request = _request(sweep, proxy, changes)
    request = replace(request, budget=budget, trains=trains)
    # The search shows its own progress and its own conclusion.
    context = sweep.context(ranks, show_outcome=_ignore, show_report=_ignore)
    return run_tune(request, sweep.folder.path, context)


def _request(sweep: HydraSweep, proxy: Sequence[str], changes: Sequence[str]) -> Request:
    subject = ConfiguredSubject(sweep.app, sweep.composed, changes)
    for key in ("halving", "tune", "pilots"):
        if subject.plan.config["sweep"].get(key):
            raise InputError(f"sweep.{key}", "is for a grid, and tune chooses its own trials")
    small = None
    if proxy:
        # A resume may give one of the proxy's secrets again.
        small = ConfiguredSubject(sweep.app, sweep.composed, [*proxy, *changes])
    configs = {"run": subject.plan.config, "proxy": (small or subject).plan.config}
    refuse_changed_data(sweep.folder, configs)
    return Request(
        subject=subject,
        proxy=small,
        proxy_overrides=sweep.app.loader.withhold_secrets(proxy),
    )


def _ignore(message: object) -> None:
    pass


def _refuse_a_sweep(sweep: HydraSweep) -> None:
    if is_search(sweep.composed):
        raise InputError("hydra/sweeper", "has no effect, since tune chooses its own trials")
    if sweep.composed.hydra.sweeper.get("params"):
        raise InputError("experiment", "describes a grid, and tune takes one run")


def _check_proxy(overrides: Sequence[str]) -> None:
    for override in overrides:
        key = key_of(override)
        if is_hydra_key(key) or key.startswith((*_CHOSEN_KEYS, "sweep.", "trainer.monitor")):
            cause = f"{key} must be the same for the proxy and the run. Give it without --proxy"
            raise InputError("--proxy", cause)
        if key == "trainer.duration" and seconds_in(override.partition("=")[2]):
            raise InputError("--proxy", "trainer.duration can't be a time. Count in updates")
