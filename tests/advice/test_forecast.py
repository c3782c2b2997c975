import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import harness
from harness.advice.forecast.law import Law, Points, Shape
from harness.schedules import WSD, Cosine, Linear
from tests.support import TINY, column, result, table

LENGTH, WARMUP, PEAK = 2000, 100, 0.002
K = np.arange(LENGTH)
RAMP = PEAK * np.minimum(1, (K + 1) / WARMUP)
PILOTS = {
    "constant": RAMP,
    "cosine": RAMP * (1 + np.cos(np.pi * np.maximum(K - WARMUP, 0) / (LENGTH - WARMUP))) / 2,
    "drop": RAMP * np.where(K < 1200, 1, 0.3),
}
LOGS = [f"{name}.csv" for name in PILOTS]
LIKE = [f"optimizer.lr={PEAK}", f"scheduler.warmup_steps={WARMUP}"]
STEPS = np.arange(39, LENGTH, 40)


def direct(rates, steps, q=0.9):
    """The formula, update by update: L0 2, A 0.5, alpha 0.4, B 0.003, p 1.6, C 200, beta 1.3."""
    found = []
    for step in steps:
        own = rates[: step + 1] / PEAK
        since = np.cumsum(own[::-1])[::-1] / LENGTH
        noise = (own**1.6 * (1 + 200 * since) ** -1.3).sum()
        found.append(2 + 0.5 * ((own**q).sum() / LENGTH) ** -0.4 + 0.003 * noise)
    return np.array(found)


def write(file, rates, losses=None, steps=STEPS, header="step,lr,loss"):
    losses = dict(
        zip(
            steps.tolist(),
            (direct(rates, steps) if losses is None else losses).tolist(),
            strict=True,
        )
    )
    rows = (f"{k},{rate!r},{losses.get(k, '')}" for k, rate in enumerate(rates.tolist()))
    Path(file).write_text("\n".join([header, *rows]))


@pytest.fixture(autouse=True)
def _logs():
    for name, rates in PILOTS.items():
        write(f"{name}.csv", rates)


def rates_of(schedule, length):
    curve = schedule.bind(length, peak=PEAK)
    return np.array([curve(k) for k in range(length)])


@pytest.mark.parametrize("seed", range(4))
def test_the_pooled_sums_are_the_direct_formulas(seed):
    rng = np.random.default_rng(seed)
    rates = PEAK * np.repeat(rng.choice([0, 0.01, 0.3, 1], 12), rng.integers(1, 3000, 12))
    rates[:10], steps = PEAK, np.append(rng.integers(len(rates), size=20), [0, len(rates) - 1])
    law = Law(PEAK, LENGTH, Shape(0.4, 1.6, np.log(200), 1.3, 0.9), (2, 0.5, 0.003))
    assert law.losses(rates, steps) == pytest.approx(direct(rates, steps), rel=1e-3)


def test_known_parameters_are_recovered_at_two_peaks(monkeypatch):
    """From curves so exact that the prior counts for nothing."""
    monkeypatch.setattr("harness.advice.forecast.law._HUBER", 1e-7)
    runs = [*PILOTS.values(), PILOTS["cosine"] / 3]
    law = Law.fitted([Points(rates, STEPS, direct(rates, STEPS, q=0.8)) for rates in runs])
    assert law.shape == pytest.approx((0.4, 1.6, np.log(200), 1.3, 0.8), rel=0.02)
    assert law.weights == pytest.approx((2, 0.5, 0.003), rel=0.02)


def test_noisy_curves_forecast_a_longer_schedule_inside_its_band():
    rng = np.random.default_rng(0)
    for name, rates in PILOTS.items():
        write(f"{name}.csv", rates, direct(rates, STEPS) * (1 + 0.001 * rng.standard_normal(50)))
    forecaster, schedule = harness.Forecaster(LOGS), WSD(warmup_steps=WARMUP)
    found = forecaster.predict(schedule, 6000)
    truth = direct(rates_of(schedule, 6000), found.steps[200:])
    assert (
        found.loss[200:] == pytest.approx(truth, rel=0.005) and found.trusted and not found.doubts
    )
    assert (found.low[200:] < truth).all() and (truth < found.high[200:]).all()
    assert [name for name, _, _ in forecaster.left_out_errors] == list(PILOTS)


def test_candidates_are_ranked_with_their_ties_and_drawn(cli):
    said = cli(
        "forecast",
        *LOGS,
        "scheduler=constant,wsd,linear",
        *LIKE,
        "trainer.duration=3000",
        "--plot",
        "p.png",
    )
    truth = {"wsd": WSD(warmup_steps=WARMUP), "linear": Linear(warmup_steps=WARMUP)}
    truth = {name: direct(rates_of(own, 3000), [2999])[0] for name, own in truth.items()}
    rows = [line.split() for line in said.out.splitlines() if "scheduler=" in line]
    assert {row[-1][10:]: float(row[2]) for row in rows if row[-1][10:] in truth} == pytest.approx(
        truth, rel=1e-3
    )
    assert [float(row[2]) for row in rows] == sorted(float(row[2]) for row in rows)
    assert rows[1][0] == "2" and Path("p.png").stat().st_size > 9999 and not said.err
    assert (
        "~2"
        in cli(
            "forecast", *LOGS, "scheduler.final_ratio=0,0.001", *LIKE, "trainer.duration=3000"
        ).out
    )


def test_the_optimum_beats_every_ordinary_schedule_under_the_true_law(cli):
    said = cli(
        "forecast", *LOGS, "trainer.duration=4000", "--optimize", "best.csv", "--csv", "out.csv"
    )
    rates = np.array(column(".", "lr", "best.csv"))
    assert rates[:WARMUP] == pytest.approx(RAMP[:WARMUP]) and (np.diff(rates[WARMUP:]) <= 0).all()
    rivals = [
        Cosine(warmup_steps=WARMUP),
        *(
            WSD(warmup_steps=WARMUP, cooldown_steps=f"{c}%", shape=s)
            for c in (2, 5, 10, 20, 50)
            for s in ("linear", "sqrt")
        ),
    ]
    assert direct(rates, [3999]) < min(direct(rates_of(own, 4000), [3999]) for own in rivals) + 1e-4
    rows = table("out.csv")
    assert len(rows) >= 1000 and list(rows[0]) == ["step", "lr", "loss", "low", "high"]
    assert rows[-1]["step"] == "3999" and "option:\n  scheduler=wsd" in said.out
    assert "Choose another name" in cli("forecast", *LOGS, "--optimize", LOGS[0], status=2).err


def test_exports_of_tensorboard_and_wandb_give_the_same_forecast():
    def final(sources):
        return harness.Forecaster(sources).predict(Cosine(warmup_steps=WARMUP), 3000).loss[-1]

    losses = {name: direct(rates, STEPS) for name, rates in PILOTS.items()}
    for name, rates in PILOTS.items():
        for tag, columns in (("loss", (STEPS, losses[name])), ("lr", (K, rates))):
            np.savetxt(
                f"{name}+{tag}.csv",
                np.c_[columns[0] + 1e9, *columns],
                delimiter=",",
                header="Wall time,Step,Value",
                comments="",
            )
    names = ",".join(
        f"{name} - eval/loss,{name} - eval/loss__MAX,{name} - train/loss" for name in PILOTS
    )
    cells = [own * scale for own in losses.values() for scale in (1, 2, 3)]
    np.savetxt(
        "wandb.csv",
        np.c_[STEPS, *cells],
        delimiter=",",
        header=f"train/global_step,{names}",
        comments="",
    )
    names = ",".join(f"{name} - train/learning_rate" for name in reversed(PILOTS))
    np.savetxt(
        "rates.csv",
        np.c_[K, *reversed(PILOTS.values())],
        delimiter=",",
        header=f"Step,{names}",
        comments="",
    )
    assert final([f"{name}+loss.csv+{name}+lr.csv" for name in PILOTS]) == pytest.approx(
        final(LOGS)
    )
    assert final("wandb.csv+rates.csv") == pytest.approx(final(LOGS))
    with pytest.raises(harness.InputError, match="Join it with the rates"):
        final("drop+loss.csv")


@pytest.mark.parametrize(
    ("sources", "overrides", "cause", "trusted"),
    [
        (["cosine.csv"], [], "only one curve", False),
        (["cosine.csv", "constant.csv", "twin.csv"], [], "only 2 different shapes", True),
        ([*LOGS, "other.csv"], [], "differ in more than the schedule", False),
        (LOGS, ["optimizer.lr=0.001"], "lies outside the fitted ones", True),
        (LOGS, ["optimizer.lr=0.02"], "no law foresees divergence", False),
        (LOGS, ["trainer.duration=1e5"], "50 times as long", False),
        (LOGS, ["scheduler.warmup_steps=0"], "warmup is far shorter", True),
        (LOGS, ["data=digits"], "the same data 87 times", False),
        ([*LOGS, "blown.csv"], [], "blown diverged at a rate of 0.002", False),
    ],
)
def test_a_doubt_widens_the_band_and_gives_its_reason(cli, sources, overrides, cause, trusted):
    write("twin.csv", RAMP)
    write("other.csv", RAMP, 1.05 * direct(RAMP, STEPS))
    write("blown.csv", RAMP, np.where(STEPS < 500, 3, np.nan))
    usual = dict(o.split("=") for o in [*LIKE, "trainer.duration=2000", *overrides])
    said = cli("forecast", *sources, *(f"{k}={v}" for k, v in usual.items()), "--csv", "out.csv")
    assert cause in said.err and ("can't be trusted" not in said.err) == trusted
    assert column(".", "high", "out.csv")[-1] > 1.01 * column(".", "loss", "out.csv")[-1]


def test_runs_too_short_for_a_decay_to_pay_are_doubted():
    assert not harness.Forecaster(LOGS).predict(Cosine(warmup_steps=WARMUP), LENGTH).doubts
    steps = STEPS // 10
    for name, rates in PILOTS.items():
        write(f"{name}.csv", rates[::10], 2 + np.cumsum(rates[::10])[steps] ** -0.4, steps)
    found = harness.Forecaster(LOGS).predict(Cosine(warmup_steps=WARMUP // 10), LENGTH // 10)
    assert "Make them longer" in found.doubts[0] and found.high[-1] > 1.05 * found.loss[-1]


@pytest.mark.parametrize(
    ("losses", "header", "cause"),
    [
        (1 + (STEPS / 1000 - 0.8) ** 2, "step,lr,val_loss", "overfits.*can't be trusted"),
        (1 - 9 / STEPS, "step,lr,loss", "it is not a loss"),
        (1 - 9 / STEPS, "step,lr,accuracy", "no column named loss"),
        (-STEPS / 9, "step,lr,loss", "not above 0"),
    ],
)
def test_what_the_law_cannot_describe_is_refused(losses, header, cause):
    write("drop.csv", PILOTS["drop"], losses, header=header)
    with pytest.raises(harness.InputError, match=cause):
        harness.Forecaster(LOGS)


def test_pilots_end_with_a_command_whose_optimum_trains(cli):
    Path("book.txt").write_text(
        "".join(np.random.default_rng(0).choice(["to ", "be ", "or ", "not "], 9000))
    )
    small = [
        "data=text",
        "data.path=book.txt",
        "data.context=8",
        "data.batch_size=8",
        "data.val_limit=16",
        "model.width=8",
        "model.depth=1",
    ]
    said = cli(
        "experiment=forecast_pilots",
        *small,
        "trainer.duration=100",
        "trainer.eval_every=null",
        "optimizer.lr=0.01",
        "hydra.sweep.dir=pilots",
    )
    assert "234 updates were computed for 300" in said.out and "best again" not in said.out
    assert {len(table(job / "evals.csv")) for job in Path("pilots").glob("pilot-*")} == {25}
    said = cli(*shlex.split(said.out.splitlines()[-1])[3:])
    cli(*shlex.split(said.out.splitlines()[-1])[3:], "hydra.run.dir=best")
    assert column("best", "lr") == column(".", "lr", "best.csv") and result("best")["step"] == 200
    assert "on the same model and data" in cli("forecast", "pilots", "model.width=16", status=2).err
    assert "is not a loss" in cli("forecast", "pilots", "--metric", "val_perplexity", status=2).err


def test_runs_of_other_models_are_refused(cli):
    cli("-m", *TINY, "trainer.eval_every=2", "model.depth=1,2", "hydra.sweep.dir=sweep")
    assert "model.depth: is 1 and 2" in cli("forecast", "sweep", status=2).err


def test_it_never_imports_torch():
    code = "import sys, harness.cli.main as m; m.main(sys.argv[1:]); print('torch' in sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", code, "forecast", *LOGS, *LIKE], capture_output=True, text=True
    )
    assert done.stdout.endswith("False\n") and "final loss" in done.stdout
