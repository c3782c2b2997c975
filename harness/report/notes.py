"""Say how far a ranking can be trusted, where its optima lie, and what the sweep saved."""

from __future__ import annotations

from harness.report.optimum import MIN_GRID_POINTS, Estimate
from harness.report.quantities import parse_numbers
from harness.report.ranking import Ranking
from harness.report.rows import CONFIDENCE, Row, welch_p_value


def notes_on(ranking: Ranking) -> list[str]:
    """Return the sentences that go with a ranking's table."""
    scored = [row for row in ranking.contenders if row.scores]
    results = [entry.result for entry in ranking.entries]
    if not scored and any(r.status == "finished" and r.monitor is None for r in results):
        return ["The runs have no validation set, so they are not ranked. Give them data.val."]
    if not scored:
        return ["No run has finished."]
    if ranking.validation_sets_differ:
        no_winner = (
            "The runs validate on different data, so their scores are not comparable, and none is "
            "the best. Give all the same data.extra_val, and rank by it with trainer.monitor or "
            "--metric."
        )
        return [no_winner, *_data_notes(ranking), *_savings_notes(ranking)]
    notes = _significance_notes(scored)
    if ranking.across:
        notes += _power_law_notes(ranking)
    else:
        notes += _edge_notes(ranking, scored)
        notes += _optimum_notes(ranking, winner=scored[0])
    notes += _data_notes(ranking)
    notes += _savings_notes(ranking)
    return notes


def _significance_notes(scored: list[Row]) -> list[str]:
    """Say whether the winner's lead is more than the seeds' luck."""
    if len(scored) < 2:
        return []
    first, second = scored[:2]
    if min(len(first.scores), len(second.scores)) < 2:
        if first.mean == second.mean:
            tie = f"The best ({first.label()}) ties with the next ({second.label()})"
            return [f"{tie}: add seed=0,1,2, or rank by a loss."]
        return ["With one run each, a small gap may be chance: add seed=0,1,2."]
    p = welch_p_value(first, second)
    verdict = "is ahead of" if p < 1 - CONFIDENCE else "is not distinguishable from"
    return [
        f"± is a {CONFIDENCE:.0%} interval for the mean over seeds.",
        f"The best ({first.label()}) {verdict} the next ({second.label()}): Welch's p = {p:.2g}.",
    ]


def _tunable_keys(ranking: Ranking) -> list[str]:
    """Return the columns whose best value is worth searching for.

    The length is a budget: that the longest run wins is no reason to widen the grid.
    """
    return [key for key in ranking.columns if key != "trainer.duration" or key == ranking.tune]


def _edge_notes(ranking: Ranking, scored: list[Row]) -> list[str]:
    """Point out each best value that is the largest or the smallest that was tried."""
    notes = []
    for key in _tunable_keys(ranking):
        if key == ranking.tune:  # each contender has a grid of its own, and its own best
            for row in scored:
                notes += _edge_note(ranking, key, row, ranking.columns_except(key))
        else:
            notes += _edge_note(ranking, key, scored[0], fixed_keys=[])
    return notes


def _edge_note(ranking: Ranking, key: str, best: Row, fixed_keys: list[str]) -> list[str]:
    """Return a note if `best` has an extreme `key` among the rows that share its `fixed_keys`."""
    rows = ranking.rows_matching(best, fixed_keys)
    grid = parse_numbers(row.settings[key] for row in rows)
    if not grid or len(grid) < MIN_GRID_POINTS:
        return []
    value = grid[best.settings[key]]
    if value == max(grid.values()):
        direction = "larger"
    elif value == min(grid.values()) and value != 0:  # there is nothing to try below 0
        direction = "smaller"
    else:
        return []
    scope = f" for {best.label(fixed_keys)}" if fixed_keys else ""
    return [
        f"The best {key}{scope}, {best.settings[key]}, is "
        f"on the grid's edge: try {direction} values."
    ]


def _optimum_notes(ranking: Ranking, winner: Row) -> list[str]:
    """Give the fitted best value of each numeric key, around the winner."""
    if ranking.tune:
        keys = [ranking.tune]
        scope = f" for {winner.label(ranking.columns_except(ranking.tune))}"
    else:
        keys = _tunable_keys(ranking)
        scope = ""
    notes = []
    for key in keys:
        optimum = ranking.optimum(key, winner)
        if optimum is not None:
            notes.append(_describe_optimum(f"{key}{scope}", optimum))
    return notes


def _power_law_notes(ranking: Ranking) -> list[str]:
    """Give the best `tune` at each value of `across`, and the power law through them."""
    notes = []
    for scale, optimum in ranking.optima.items():
        notes.append(_describe_optimum(f"{ranking.tune} at {ranking.across}={scale}", optimum))
    law = ranking.power_law
    if law is None:
        notes.append(f"A power law needs a bracketed optimum at two values of {ranking.across}.")
        return notes
    notes.append(f"It goes as {ranking.across} to the power {law.exponent}.")
    if ranking.at_number:
        prediction = law.at(ranking.at_number)
        notes.append(
            f"Carried to {ranking.across}={ranking.at}, the best {ranking.tune} is {prediction}."
        )
    return notes


def _describe_optimum(subject: str, optimum: Estimate | str | None) -> str:
    if isinstance(optimum, Estimate):
        return f"The fitted best {subject} is {optimum}."
    reason = optimum or "needs three values to be fitted"
    return f"The best {subject} {reason}."


def _data_notes(ranking: Ranking) -> list[str]:
    """Warn where the data makes the scores optimistic, or not comparable."""
    notes = []
    used_test_set = any(entry.result.validated_on == "test" for entry in ranking.entries)
    if used_test_set and len(ranking.rows) > 1:
        notes.append(
            "Selected on the test set, so the best score is optimistic: set data.val_fraction=null."
        )
    if _data_changed_between_runs(ranking):
        notes.append("The data's content changed between runs that name the same data.")
    return notes


def _data_changed_between_runs(ranking: Ranking) -> bool:
    """Return whether two runs with the same data config read different content."""
    fingerprints: dict[str, set[object]] = {}
    for entry in ranking.entries:
        if entry.result.inputs:
            data_config = repr(entry.config.get("data"))
            fingerprints.setdefault(data_config, set()).add(entry.result.inputs["data"])
    return any(len(versions) > 1 for versions in fingerprints.values())


def _savings_notes(ranking: Ranking) -> list[str]:
    """Count the updates that shared prefixes and halving saved."""
    entries = ranking.entries
    computed = sum(entry.result.computed_steps for entry in entries)
    reached = sum(max(0, entry.result.step - entry.branch_step) for entry in entries)
    notes = []
    if computed < reached:
        notes.append(
            f"Shared prefixes: {computed:,} updates were computed for "
            f"{reached:,}, saving {1 - computed / reached:.0%}."
        )
    pruned = ranking.pruned_rows()
    if pruned:
        planned = sum(entry.result.total_steps - entry.branch_step for entry in entries)
        notes.append(
            f"Halving dropped {len(pruned):,} of {len(ranking.rows):,} settings: "
            f"{computed:,} updates were computed, of the whole grid's {planned:,}, "
            f"saving {1 - computed / planned:.0%}."
        )
    return notes
