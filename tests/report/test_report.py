import json
import math
import shlex
from pathlib import Path

import numpy as np
import pytest
import yaml
from scipy import stats

from harness.report.optimum import optimum
from harness.report.rows import Row
from tests.support import TINY, assert_same_run, table


def made(value, seed=0, status="finished", error=None, **settings):
    """A run folder as the harness writes it, with the given final accuracy."""
    folder = Path("runs", str(len(list(Path().glob("runs/*")))))
    folder.mkdir(parents=True)
    overrides = [f"{key}={setting}" for key, setting in {**settings, "seed": seed}.items()]
    outcome = {
        "status": status,
        "step": 2,
        "computed_steps": 2,
        "monitor": "val_accuracy:max",
        "error": error,
    }
    outcome |= {"metrics": {"val_accuracy": value}, "best": {"value": 1 - value}}
    trainer = {"duration": settings.pop("trainer.duration", 2)}
    (folder / "config.yaml").write_text(
        yaml.safe_dump({"trainer": trainer, "seed": seed, **settings})
    )
    (folder / "launch.json").write_text(
        json.dumps({"format": 1, "overrides": overrides, "command": overrides})
    )
    (folder / "result.json").write_text(json.dumps({"format": 1, **outcome}))
    (folder / "steps.csv").write_text("step,epoch,lr,loss,elapsed\n0,0,0.1,2,0\n1,0,0.1,1,0\n")


@pytest.mark.parametrize(
    ("second", "verdict"),
    [([0.7, 0.9, 0.85], "is not distinguishable from"), ([0.5, 0.52, 0.55], "is ahead of")],
)
def test_seeds_become_a_mean_with_its_interval(cli, second, verdict):
    first = [0.9, 0.92, 0.87]
    for seed in range(3):
        made(first[seed], seed, rate=2), made(second[seed], seed, rate=1)
    said, row = cli("report", "runs"), table("report/report.csv")[0]
    low, high = stats.ttest_1samp(first, 0).confidence_interval()
    assert (float(row["val_accuracy"]), float(row["ci95"])) == pytest.approx(
        ((low + high) / 2, (high - low) / 2)
    )
    assert (
        f"{verdict} the next (rate=1): Welch's p = "
        f"{stats.ttest_ind(first, second, equal_var=False).pvalue:.2g}" in said.out
    )
    assert list(row)[:3] == ["rank", "rate", "val_accuracy"]


@pytest.mark.parametrize(
    ("grid", "best", "said"),
    [
        ([1, 2, 3], 3, "try larger"),
        (["1%", "2%", "10%"], "1%", "try smaller"),
        ([1, 2, 3], 2, None),
        ([0, 1, 2], 0, None),
    ],
)
def test_a_best_value_on_the_edge_is_pointed_out(cli, grid, best, said):
    for value in grid:
        made(0.9 if value == best else 0.5, warmup=value)
    out = cli("report", "runs").out
    assert said in out if said else "edge" not in out


def test_that_the_longest_run_wins_is_no_reason_to_widen_the_grid(cli):
    for length in (2, 4, 8):
        made(length / 10, **{"trainer.duration": length})
    out = cli("report", "runs").out
    assert "trainer.duration" in out and "edge" not in out and "bracketed" not in out


def test_a_setting_that_lost_a_seed_ranks_below_those_that_did_not(cli):
    (
        made(0.99, 0, rate=2),
        made(0.1, 1, "diverged", "the loss is nan", rate=2),
        made(0.5, 0, rate=1),
        made(0.5, 1, rate=1),
    )
    assert "diverged: the loss is nan" in cli("report", "runs").out
    assert [(row["rate"], row["status"]) for row in table("report/report.csv")] == [
        ("1", "finished"),
        ("2", "1 finished, 1 diverged"),
    ]


def test_ranking_by_the_best_evaluation(cli):
    made(0.9, rate=1), made(0.8, rate=2)
    assert cli("report", "runs", "--best").out.rstrip().endswith("rate=2 seed=0")


@pytest.mark.pictures
def test_each_contender_is_ranked_at_its_own_best(cli):
    for shape, values in {"a": [0.5, 0.9, 0.6], "b": [0.7, 0.75, 0.8]}.items():
        for peak, value in zip([1, 10, 100], values, strict=True):
            made(value, shape=shape, peak=peak)
    out = cli("report", "runs", "--tune=peak").out
    assert [line.split()[:4] for line in out.splitlines() if "finished" in line] == [
        ["1", "a", "10", "0.9000"],
        ["2", "b", "100", "0.8000"],
    ]
    assert "The best peak for shape=b, 100, is on the grid's edge" in out


@pytest.mark.pictures
def test_users_text_stays_text(cli):
    nasty = ["=cmd|'/c calc'!A1", "<script>alert(1)</script>", "[/bold] $\\frac$ :smile:"]
    for i, text in enumerate(nasty):
        made(0.9 - i / 10, label=text, error=text)
    out, page = cli("report", "runs").out, Path("report/report.html").read_text()
    assert (
        "<script>" not in page
        and "&lt;script&gt;" in page
        and 'src="data:image/png;base64,iVBOR' in page
    )
    assert [row["label"] for row in table("report/report.csv")] == [f"'{nasty[0]}", *nasty[1:]]
    assert out.count(nasty[2]) >= 2 and shlex.split(out.splitlines()[-1])[3] == f"label={nasty[0]}"


@pytest.mark.pictures
def test_only_what_varies_is_shown_and_the_winner_can_be_run_again(cli):
    said = cli(
        "-m", "scheduler=noam,linear", "scheduler.warmup_steps=1,5", *TINY, "hydra.sweep.dir=sweep"
    )
    best = table("sweep/report.csv")[0]
    assert list(best)[:4] == ["rank", "scheduler", "scheduler.warmup_steps", "val_accuracy"]
    cli(*shlex.split(said.out.splitlines()[-1])[3:], "hydra.run.dir=again")
    assert_same_run("again", Path("sweep", best["folders"]))


def test_tensorboards_hparams_view_reads_the_folder(cli):
    from tensorboard import context
    from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
    from tensorboard.plugins import base_plugin
    from tensorboard.plugins.hparams import api_pb2, backend_context, list_session_groups

    cli("-m", "optimizer.lr=0.001,0.01", *TINY, "hydra.sweep.dir=sweep")
    runs = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory("sweep").Reload()
    backend = backend_context.Context(
        base_plugin.TBContext(data_provider=data_provider.MultiplexerDataProvider(runs, "sweep"))
    )
    request = api_pb2.ListSessionGroupsRequest(
        allowed_statuses=[api_pb2.STATUS_UNKNOWN], slice_size=9
    )
    groups = (
        list_session_groups.Handler(context.RequestContext(), backend, "", request)
        .run()
        .session_groups
    )
    found = {
        group.hparams["optimizer.lr"].number_value: group.metric_values[0].value for group in groups
    }
    assert found == pytest.approx(
        {float(r["optimizer.lr"]): float(r["val_accuracy"]) for r in table("sweep/report.csv")}
    )


def bowl(rates, best, noise=0.0, **settings):
    """Accuracy is a parabola in the logarithm of the rate."""
    for rate in rates:
        for seed, luck in enumerate((-noise, 0, noise)):
            made(0.9 - 0.01 * math.log(rate / best) ** 2 + luck, seed, rate=rate, **settings)


@pytest.mark.parametrize(
    ("best", "noise", "said"),
    [
        (3, 0, "fitted best rate is 3 (3 to 3)"),
        (20, 0, "not bracketed: no larger value than 8"),
        (3, 0.1, "is flat"),
    ],
)
def test_the_optimum_lies_between_the_grids_points(cli, best, noise, said):
    bowl([1, 2, 4, 8], best, noise)
    assert said in cli("report", "runs").out


def test_the_optimums_interval_holds_the_truth_nineteen_times_in_twenty():
    rng, held = np.random.default_rng(0), 0
    for _ in range(200):
        rows = [
            Row({"rate": str(r)}, [None] * 3, list(math.log(r / 3) ** 2 + rng.normal(0, 0.1, 3)))
            for r in (1, 2, 4, 8)
        ]
        low, high = optimum(rows, "rate", 1).interval
        held += low < 3 < high
    assert 180 <= held <= 199


@pytest.mark.pictures
def test_the_optimum_is_carried_along_a_power_law(cli):
    for width in (1, 4, 16):
        bowl([1, 2, 4, 8, 16], 10 * width**-0.5, width=width)
    said = cli("report", "runs", "--tune", "rate", "--across", "width", "--at", "100").out
    assert "to the power -0.5 (" in said and "Carried to width=100, the best rate is 1 (" in said
    assert "needs --tune" in cli("report", "runs", "--across", "width", status=2).err


@pytest.mark.pictures
@pytest.mark.parametrize("values", [[i * 0.01 for i in range(40)], [0, *(2**i for i in range(14))]])
def test_ticks_and_labels_are_plain_numbers(cli, monkeypatch, values):
    from matplotlib.axis import Axis

    labels, draw = [], Axis.draw
    monkeypatch.setattr(
        Axis,
        "draw",
        lambda self, r: (draw(self, r), labels.extend(t.get_text() for t in self.get_ticklabels())),
    )
    for value in values:
        made(value, ratio=value)
    assert "00000" not in cli("report", "runs").out
    assert labels and not [label for label in labels if "$" in label]
