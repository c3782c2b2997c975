"""`compare_schedules` does the work of the `forecast` command: it fits, forecasts and ranks."""

from __future__ import annotations

import csv
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from harness.advice.forecast.candidates import Candidates
from harness.advice.forecast.forecaster import Forecast, Forecaster
from harness.advice.forecast.log_options import LogOptions
from harness.advice.forecast.log_sources import split_source
from harness.advice.forecast.stated_schedule import StatedSchedule
from harness.config.overrides import key_of
from harness.errors import InputError
from harness.logs.locate import find_logs
from harness.store.folder import check_output
from harness.system.files import atomic_write
from harness.system.sheets import as_text


@dataclass(frozen=True)
class Comparison:
    """The forecasts of some schedules, and the fit that they came from."""

    forecaster: Forecaster
    ranked: dict[str, Forecast]
    """The forecasts by label, in order of final loss. Those that can't be trusted come last."""
    nearest_option: str | None
    """The overrides of the ordinary schedule that is nearest the optimised one, if there is one."""
    train_arguments: Sequence[str]
    """The arguments that train the optimised schedule, if there is one."""
    from_logs: Mapping[str, float]
    """The settings that were not given, and were taken from the logs."""
    default_scheduler: str | None
    """The option that was forecast, if nothing chose one."""
    is_of_other_trainer: bool
    """Whether no curve is of a run that a config of ours describes."""


def compare_schedules(
    sources: list[str],
    overrides: list[str],
    flags: Mapping[str, str | None],
    *,
    options: LogOptions,
    schedules: Sequence[str] = (),
    csv_file: Path | None = None,
    plot_file: Path | None = None,
    optimized_file: Path | None = None,
    trust: bool = False,
) -> Comparison:
    """Fit the runs and logs in `sources`, and forecast each schedule that `overrides` describe.

    `flags` are Hydra's config flags. `schedules` has the overrides of the logs that have no rates.
    The curves are written to `csv_file` and drawn in `plot_file`.
    With `optimized_file`, the best rates for the run's length are found and written there too.
    `trust` lets the code run that someone else's run names.
    """
    stated = [StatedSchedule(text, flags).curve for text in schedules]
    forecaster = Forecaster(sources, **asdict(options), schedules=stated)
    candidates = Candidates(forecaster, flags, overrides, trust)
    outputs = {"--csv": csv_file, "--plot": plot_file, "--optimize": optimized_file}
    _check_outputs(outputs, _input_files(sources, overrides))

    names_a_schedule = any(key_of(override).startswith("scheduler") for override in overrides)
    requested = candidates.forecasts() if names_a_schedule or not optimized_file else {}
    optimized: dict[str, Forecast] = {}
    nearest_option = None
    train_arguments: Sequence[str] = []
    if optimized_file:
        optimized, train_arguments = candidates.write_best_rates(optimized_file)
        nearest_option = list(optimized)[1]  # it follows the optimised schedule itself
    ranked = _rank(optimized | requested)

    if csv_file:
        _write_csv(requested or {"optimised": optimized["optimised"]}, csv_file)
    if plot_file:
        from harness.advice.forecast.figure import draw

        draw(forecaster, ranked, plot_file)
    return Comparison(
        forecaster,
        ranked,
        nearest_option,
        train_arguments,
        from_logs=candidates.from_logs,
        default_scheduler=candidates.default_scheduler if requested else None,
        is_of_other_trainer=not candidates.has_base_run,
    )


def _rank(forecasts: Mapping[str, Forecast]) -> dict[str, Forecast]:
    def merit(label: str) -> tuple[bool, float]:
        return not forecasts[label].trusted, forecasts[label].loss[-1]

    return {label: forecasts[label] for label in sorted(forecasts, key=merit)}


def _input_files(sources: Sequence[str], overrides: Sequence[str]) -> set[Path]:
    """Return every file that may be read: the sources' logs and any rates files."""
    paths: set[Path] = set()
    for source in sources:
        paths.update(split_source(source))
    for override in overrides:
        if key_of(override).endswith(".file"):
            values = override.partition("=")[2].split(",")
            paths.update(Path(value.strip("'")).expanduser() for value in values)
    files = set()
    for path in paths:
        for log_files in find_logs(path):
            files.update([file.resolve() for file in log_files.files])
    return files


def _check_outputs(outputs: Mapping[str, Path | None], inputs: set[Path]) -> None:
    """Refuse an output, given by its flag, that would overwrite an input or another output."""
    taken = set(inputs)
    for flag, file in outputs.items():
        if not file:
            continue
        check_output(flag, file)
        if file.resolve() in taken:
            cause = f"{file} is read or written by this command already. Choose another name"
            raise InputError(flag, cause)
        taken.add(file.resolve())


def _write_csv(forecasts: Mapping[str, Forecast], file: Path) -> None:
    """Several forecasts are stacked, with a `schedule` column that tells them apart."""
    is_stacked = len(forecasts) > 1
    header = ["step", "lr", "loss", "low", "high"]
    if is_stacked:
        header.append("schedule")
    with atomic_write(file) as out:
        writer = csv.writer(out, lineterminator="\n")
        writer.writerow(header)
        for label, forecast in forecasts.items():
            arrays = (forecast.steps, forecast.lr, forecast.loss, forecast.low, forecast.high)
            columns = [array.tolist() for array in arrays]
            if is_stacked:
                columns.append([as_text(label.lstrip("+~"))] * len(forecast.steps))
            writer.writerows(zip(*columns, strict=True))
