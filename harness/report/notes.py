"""Say how far a ranking can be trusted, where its optima lie, and what the sweep saved."""

from __future__ import annotations

from harness.report.entries import Entry
from harness.report.optimum import Optimum
from harness.report.ranking import Ranking
from harness.report.rows import CONFIDENCE, Row, amounts, p_value


def notes_on(ranking: Ranking) -> list[str]:
    ranked = [row for row in ranking.leaders if row.values]
    if not ranked:
        return ["No run has finished."]
    notes = [*_on_chance(ranked), *_on_edges(ranking, ranked), *_on_optima(ranking, ranked)]
    if (
        any(entry.result.validated_on == "test" for entry in ranking.entries)
        and len(ranking.rows) > 1
    ):
        notes.append(
            "Selected on the test set, so the best score is optimistic: set data.val_fraction."
        )
    contents = {
        (repr(e.config.get("data")), e.result.inputs["data"])
        for e in ranking.entries
        if e.result.inputs
    }
    if len(contents) > len(dict(contents)):
        notes.append("The data's content changed between runs that name the same data.")
    if _validation_sets(ranking) > 1:
        notes.append(
            "The runs validate on different data, so their scores are not comparable. Give "
            "all the same data.extra_val, and rank by it with trainer.monitor or --metric."
        )
    total = sum(max(0, entry.result.step - entry.since) for entry in ranking.entries)
    computed = sum(entry.result.computed_steps for entry in ranking.entries)
    if computed < total:
        notes.append(
            f"Shared prefixes: {computed:,} updates were computed for "
            f"{total:,}, saving {1 - computed / total:.0%}."
        )
    if dropped := ranking.dropped():
        whole = sum(entry.result.total_steps - entry.since for entry in ranking.entries)
        notes.append(
            f"Halving dropped {len(dropped):,} of {len(ranking.rows):,} settings: "
            f"{computed:,} updates "
            f"were computed, of the whole grid's {whole:,}, saving {1 - computed / whole:.0%}."
        )
    return notes


def _tunable(ranking: Ranking) -> list[str]:
    """The length is a budget: that the longest run wins is no reason to widen the grid."""
    return [key for key in ranking.columns if key != "trainer.duration" or key == ranking.tune]


def _validation_sets(ranking: Ranking) -> int:
    """How many different ones the metric was measured on."""

    def source(entry: Entry) -> tuple[str, ...]:
        data = entry.config.get("data") or {}
        for name in data.get("extra_val") or ():
            if ranking.monitor.metric.startswith(f"val_{name}_"):
                return (f"data.extra_val.{name}",)
        own = ("data._target_", "data.name", "data.path")
        return ("data.val_path",) if data.get("val_path") else own

    contents = {entry.result.inputs.get("data") for entry in ranking.entries} - {None}
    places = {tuple(map(entry.setting, source(entry))) for entry in ranking.entries}
    return min(len(contents), len(places))


def _on_chance(ranked: list[Row]) -> list[str]:
    if len(ranked) < 2:
        return []
    first, second = ranked[:2]
    if min(len(first.values), len(second.values)) < 2:
        return ["With one run each, a small gap may be chance: add seed=0,1,2."]
    p = p_value(first, second)
    verdict = "is ahead of" if p < 1 - CONFIDENCE else "is not distinguishable from"
    return [
        f"± is a {CONFIDENCE:.0%} interval for the mean over seeds.",
        f"The best ({first.label()}) {verdict} the next ({second.label()}): Welch's p = {p:.2g}.",
    ]


def _on_optima(ranking: Ranking, ranked: list[Row]) -> list[str]:
    def told(key: str, where: str, found: Optimum | str | None) -> list[str]:
        if isinstance(found, Optimum):
            return [f"The fitted best {key}{where} is {found}."]
        return [f"The best {key}{where} {found or 'needs three values to be fitted'}."]

    if not ranking.across:
        fitted = {
            key: ranking.optimum(key, ranked[0])
            for key in ([ranking.tune] if ranking.tune else _tunable(ranking))
        }
        where = (
            f" for {ranked[0].label(k for k in ranking.columns if k != ranking.tune)}"
            if ranking.tune
            else ""
        )
        return [note for key, own in fitted.items() if own for note in told(key, where, own)]
    key, law = str(ranking.tune), ranking.power_law
    notes = [
        n
        for at, own in ranking.optima.items()
        for n in told(key, f" at {ranking.across}={at}", own)
    ]
    if not law:
        return [
            *notes,
            f"A power law needs a bracketed optimum at two values of {ranking.across}.",
        ]
    notes.append(f"It goes as {ranking.across} to the power {law.exponent}.")
    if ranking.at_amount:
        carried = law.at(ranking.at_amount)
        notes.append(f"Carried to {ranking.across}={ranking.at}, the best {key} is {carried}.")
    return notes


def _on_edges(ranking: Ranking, ranked: list[Row]) -> list[str]:
    notes = []
    for key in _tunable(ranking):
        for row in ranked if key == ranking.tune else ranked[:1]:
            others = [k for k in ranking.columns if k != key] if key == ranking.tune else []
            peers = [
                r for r in ranking.rows if all(r.settings[k] == row.settings[k] for k in others)
            ]
            grid = amounts(peer.settings[key] for peer in peers)
            if not grid or len(grid) < 3 or ranking.across:
                continue
            value, whose = (
                grid[row.settings[key]],
                f" for {row.label(others)}" if others else "",
            )
            if value == max(grid.values()) or 0 != value == min(grid.values()):
                way = "larger" if value == max(grid.values()) else "smaller"
                notes.append(
                    f"The best {key}{whose}, {row.settings[key]}, is "
                    f"on the grid's edge: try {way} values."
                )
    return notes
