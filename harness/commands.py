"""The commands as Python functions, for scripts and notebooks.

Each takes the overrides of its command line, and returns a result that pandas can make a table of.
"""

from __future__ import annotations

import signal
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
from hydra.types import RunMode

from harness.checks.plan import warn_of_sweep_keys
from harness.config.app import App
from harness.config.hydra_job import hydra_job, settle_run_dir
from harness.config.overrides import (
    escape_interpolations,
    key_of,
    normalized,
    quote,
    refuse_sweeps,
    refuse_wrong_folder_key,
)
from harness.config.run_name import new_run_name
from harness.errors import InputError, check_type, describe_error
from harness.report.ranking import Ranking
from harness.run import start
from harness.run.check import CheckResult, check_run
from harness.run.context import RunContext
from harness.run.rehearsal import ConfiguredRun, ScriptedRun
from harness.store.schema import Result
from harness.store.tables import EVALS, STEPS
from harness.sweeps.hydra_sweep import HydraSweep, is_search
from harness.sweeps.search import search
from harness.sweeps.starts import sweep_grid
from harness.sweeps.sweep import SweepContext
from harness.system.process import leave_process_as_it_is, rank_count
from harness.tuning.from_config import tune_config
from harness.tuning.outcome import TuneResult
from harness.tuning.subject import Stopped
from harness.tuning.tune import Request, run_tune

Overrides = str | Sequence[str]
MakeArguments = Callable[[], Mapping[str, Any]]
Folder = str | Path | None


@dataclass(frozen=True, kw_only=True)
class TrainResult(Result):
    """How a run of `harness.train` ended: a `Result` that also has the run's `folder` and logs.

    `steps` has a dict for each update, and `evaluations` one for each evaluation.
    `pandas.DataFrame` makes a table of either, or of a list of results.
    """

    folder: Path

    @property
    def steps(self) -> list[dict[str, float]]:
        """The rows of steps.csv."""
        return list(STEPS.rows(self.folder))

    @property
    def evaluations(self) -> list[dict[str, float]]:
        """The rows of evals.csv."""
        return list(EVALS.rows(self.folder))


@dataclass(frozen=True, kw_only=True)
class SweepTable:
    """The ranked runs of a sweep, as `harness.sweep` returns them.

    `best` has the winning value of each key that was swept. `runs` has a dict for each run, with
    the best setting first: what was swept, the status and the last metrics.
    `pandas.DataFrame(result)` makes a table of those. The runs lie in `folder`.
    """

    folder: Path
    best: dict[str, Any]
    runs: list[dict[str, Any]] = field(repr=False)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(self.runs)


def train(*overrides: Overrides, folder: Folder = None, config_dir: Folder = None) -> TrainResult:
    """Train the run that the config `overrides` describe, and return a `TrainResult`.

    It does what `python -m harness` does. Logs and checkpoints go into `folder`, which stands for
    `hydra.run.dir`. If that holds this run already, training goes on. `config_dir` is a folder of
    your own config files, as for `--config-dir`. After a signal such as Ctrl-C, the state is saved
    and the signal is raised again.

    >>> run = harness.train("model=mlp", "optimizer.lr=0.01", "trainer.duration=20")
    step 20/20 ...
    >>> run.status, run.steps[0]["lr"]
    ('finished', 0.01)
    """
    typed = _read_overrides(overrides, folder, sweeping=False)
    refuse_sweeps(typed, "call harness.sweep")
    app = _app(config_dir)
    composed = app.compose_for_folder(_keeping_the_callers_logging(typed), sweeping=False)
    if composed.hydra.mode == RunMode.MULTIRUN:
        cause = "makes this config a sweep: call harness.sweep, or add hydra.mode=RUN for one run"
        raise InputError("hydra.mode", cause)
    path = settle_run_dir(composed)
    job = app.job(composed)
    warn_of_sweep_keys(typed)
    context = RunContext(job=hydra_job(app, composed))
    result, _ = start.train(job.plan(), path, job.launch, context)
    _raise_again(context.stop.number)
    return TrainResult(**vars(result), folder=path)


def sweep(*overrides: Overrides, folder: Folder = None, config_dir: Folder = None) -> SweepTable:
    """Train a run for each combination of the listed values, and return a `SweepTable`.

    `overrides` are those of `python -m harness -m`. The runs go into `folder`, which stands for
    `hydra.sweep.dir`. `config_dir` is a folder of your own config files, as for `--config-dir`. A
    run that fails has that in its row, and stops no other.

    >>> table = harness.sweep("model=mlp", "trainer.duration=20", "optimizer.lr=0.00001,0.01")
    step 20/20 ...
    >>> table.best
    {'optimizer.lr': 0.01}
    """
    hydra_sweep = _open_sweep(_read_overrides(overrides, folder, sweeping=True), config_dir)
    context = hydra_sweep.context(None, SweepContext.show_outcome, lambda ranking: None)
    train_jobs = search if is_search(hydra_sweep.composed) else sweep_grid
    result = train_jobs(hydra_sweep, context)
    _raise_again(result.signal)
    ranking = result.ranking
    if ranking is None:
        return SweepTable(folder=result.folder, best={}, runs=[])
    runs = _rows_of_runs(ranking)
    best = {key: runs[0][key] for key in ranking.columns} if ranking.rows[0].scores else {}
    return SweepTable(folder=result.folder, best=best, runs=runs)


def tune(
    *run: Overrides | MakeArguments,
    budget: float = 1,
    proxy: Overrides | MakeArguments | None = None,
    train: bool = True,
    folder: Folder = None,
    config_dir: Folder = None,
) -> TuneResult:
    """Choose a run's peak rate, warmup and shape in short trials, and then train it.

    It does what `python -m harness tune` does, and returns a `TuneResult`. `run` is config
    overrides, or one function that builds the arguments of `fit` and returns them as a dict. That
    function is called for each trial. Leave out its `schedule` to have the shape chosen.

    `budget` is what the search may cost, as a multiple of the run's cost. `proxy` describes a
    smaller model to search on: by further overrides, or by another function. With `train=False` it
    only searches. The trials and the final run go into `folder`. `config_dir` is a folder of your
    own config files, as for `--config-dir`.

    >>> tuned = harness.tune("model=mlp", "trainer.duration=200", budget=0.5)
    step 200/200 ...
    >>> tuned.final.status
    'finished'
    """
    try:
        function = _only_function(run, config_dir)
        if function:
            return _tune_function(function, budget, proxy, train, folder)
        typed = _read_overrides(run, folder, sweeping=True, takes_lists=False)
        proxy_overrides = normalized(_flatten([proxy or []]), sweeping=False)
        refuse_sweeps([*typed, *proxy_overrides])
        hydra_sweep = _open_sweep(typed, config_dir)
        return tune_config(hydra_sweep, None, budget=budget, proxy=proxy_overrides, trains=train)
    except Stopped as stop:
        _raise_again(stop.signal)
        raise KeyboardInterrupt from None  # the caller's own handler has returned


def check(*run: Overrides | MakeArguments, config_dir: Folder = None) -> CheckResult:
    """Test that a run is the same with evaluations, in micro-batches and across a resume.

    It trains the run's first updates in each of those ways, as `python -m harness check` does, and
    returns a `CheckResult`. `run` is config overrides, or one function that builds the arguments of
    `fit` and returns them as a dict. That function is sent to new processes, so cloudpickle must be
    able to send all that it refers to. `config_dir` is a folder of your own config files, as for
    `--config-dir`.

    >>> harness.check("model=mlp").passed
    True
    """
    function = _only_function(run, config_dir)
    if function:
        subject = ScriptedRun(_Portable(function))
        with _hidden_main_module():
            return check_run(subject)
    typed = normalized(_flatten(run), sweeping=False)
    refuse_sweeps(typed)
    app = _app(config_dir)
    job = app.job(app.compose(typed))
    warn_of_sweep_keys(typed)
    with nullcontext() if "__main__." in str(job.config) else _hidden_main_module():
        return check_run(ConfiguredRun(job))


def _tune_function(
    function: MakeArguments, budget: float, proxy: object, trains: bool, folder: Folder
) -> TuneResult:
    from harness.engine.randomness import preserve_generators
    from harness.tuning.scripted import ScriptedSubject

    _refuse_several_ranks()
    if proxy is not None and not callable(proxy):
        raise InputError("proxy", "must be a function too, since the run is given by one")
    with preserve_generators():
        subject = ScriptedSubject(function)
        if folder and subject.folder:
            raise InputError("folder", "is given twice: here, and by the function")
        path = Path(folder or subject.folder or f"multirun/{new_run_name()}")
        request = Request(
            subject=subject,
            budget=budget,
            proxy=ScriptedSubject(proxy) if proxy else None,
            trains=trains,
        )
        result = run_tune(request, path.expanduser().absolute(), SweepContext())
    return replace(result, model=subject.model if trains else None)


def _only_function(run: Sequence[object], config_dir: Folder) -> MakeArguments | None:
    """Return the function that describes the run, or None if overrides do."""
    functions = [each for each in run if callable(each)]
    if not functions:
        return None
    if len(run) > 1 or config_dir:
        raise InputError("", "a function describes the whole run, so no config goes with it")
    return functions[0]


def _flatten(overrides: Sequence[object]) -> list[str]:
    flat: list[str] = []
    for each in overrides:
        for override in each if isinstance(each, list | tuple) else [each]:
            text = check_type("an override", override, str, "'optimizer.lr=0.01'")
            if text.startswith("-"):
                cause = "is a flag. In Python, use a keyword argument, such as config_dir='conf'"
                raise InputError(text, cause)
            flat.append(text)
    return flat


def _read_overrides(
    overrides: Sequence[object], folder: Folder, sweeping: bool, takes_lists: bool = True
) -> list[str]:
    typed = normalized(_flatten(overrides), sweeping and takes_lists)
    refuse_wrong_folder_key(typed, sweeping)
    if folder is None:
        return typed
    key = "hydra.sweep.dir" if sweeping else "hydra.run.dir"
    if key in map(key_of, typed):
        raise InputError("folder", f"is given twice: here, and as {key}")
    return [*typed, f"{key}={quote(escape_interpolations(str(folder)))}"]


def _app(config_dir: Folder) -> App:
    leave_process_as_it_is()
    return App({"config_dir": str(config_dir) if config_dir else None})


def _open_sweep(overrides: list[str], config_dir: Folder) -> HydraSweep:
    _refuse_several_ranks()
    app = _app(config_dir)
    overrides = _keeping_the_callers_logging(overrides)
    return HydraSweep.new(app, app.compose_for_folder(overrides, sweeping=True), overrides)


def _keeping_the_callers_logging(overrides: list[str]) -> list[str]:
    """Add the overrides that keep Hydra from replacing the caller's logging by its own."""
    for group in ("hydra/hydra_logging", "hydra/job_logging"):
        if group not in map(key_of, overrides):
            overrides = [*overrides, f"{group}=none"]
    return overrides


def _refuse_several_ranks() -> None:
    if rank_count() > 1:
        raise InputError("", "on several ranks, sweep and tune with `torchrun -m harness`")


def _raise_again(number: int) -> None:
    """Now that the state is saved, let the signal do to the caller what it would have done."""
    if number:
        signal.raise_signal(number)


def _rows_of_runs(ranking: Ranking) -> list[dict[str, Any]]:
    rows = []
    for row in ranking.rows:
        for entry in row.entries:
            # The config has numbers as numbers. An option's name is only in the ranking.
            settings = {key: entry.flat_config.get(key, text) for key, text in row.settings.items()}
            result = entry.result
            rows.append(
                {
                    **settings,
                    "seed": entry.config.get("seed"),
                    "status": result.status,
                    "step": result.step,
                    **result.metrics,
                    **(result.test or {}),
                    "error": result.error,
                    "folder": str(entry.path),
                }
            )
    return rows


class _Portable:
    """A function that another process can call, even if it was defined in a notebook."""

    def __init__(self, function: MakeArguments) -> None:
        try:
            self._pickled = cloudpickle.dumps(function)
        except Exception as error:  # pickling runs the user's code
            cause = f"can't be sent to another process ({describe_error(error)})"
            raise InputError("the function", cause) from error

    def __call__(self) -> Mapping[str, Any]:
        arguments: Mapping[str, Any] = cloudpickle.loads(self._pickled)()
        return arguments


@contextmanager
def _hidden_main_module() -> Iterator[None]:
    """Keep new processes from running the caller's script again, as they would to import it."""
    main_module = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main_module
