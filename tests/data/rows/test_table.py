"""A table of numbers and words trains with no code, and its export says how to use it."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import harness
from harness.data import Table
from harness.errors import InputError
from tests.support import amended, assert_same_run, result

HOUSES = ["data=table", "data.path=houses.csv", "data.target=price", "trainer.eval_every=null"]


def write_houses(path, count, seed):
    """Write sizes, towns and prices, and return them as a linear model's inputs and target."""
    rng = np.random.default_rng(seed)
    size = rng.uniform(40, 300, count).round(1)
    is_city = rng.random(count) < 0.5
    price = (size * np.where(is_city, 4000, 2500) + rng.normal(0, 9000, count)).round()
    lines = ["id,size,town,price"]
    for row in range(count):
        lines.append(f"{row},{size[row]},{'city' if is_city[row] else 'village'},{price[row]:.0f}")
    Path(path).write_text("\n".join(lines))
    return np.column_stack([size, is_city, np.ones(count)]), price


def load(text, val_path="t.csv"):
    Path("t.csv").write_text(text)
    return Table(path="t.csv", target="y", val_path=val_path).load(0, torch.device("cpu"))


def test_prices_are_learned_as_well_as_by_a_line_and_errors_are_in_their_units(cli):
    inputs, prices = write_houses("houses.csv", 200, seed=0)
    val_inputs, val_prices = write_houses("val.csv", 50, seed=1)
    said = cli(*HOUSES, "data.val_path=val.csv", "trainer.duration=200", "hydra.run.dir=run")
    assert "not used: id (it identifies rows)" in said.err
    line = np.linalg.lstsq(inputs, prices)[0]
    metrics = result("run")["metrics"]
    assert metrics["val_rms_error"] < np.sqrt(np.mean((val_inputs @ line - val_prices) ** 2))

    cli("export", "run", "--out", "out")
    preprocessing = json.loads(Path("out/preprocessing.json").read_text())
    size, town = preprocessing["features"]
    assert (size["mean"], town["categories"]) == (
        pytest.approx(inputs[:, 0].mean()),
        ["city", "village"],
    )
    scaled = (val_inputs[:, 0] - size["mean"]) / size["std"]
    features = torch.tensor(np.column_stack([scaled, val_inputs[:, 1], 1 - val_inputs[:, 1]]))
    outputs = harness.load_model("run")(features.float()).detach().numpy()[:, 0]
    predicted = outputs * preprocessing["target"]["std"] + preprocessing["target"]["mean"]
    error = np.abs(predicted - val_prices).mean()
    assert metrics["val_absolute_error"] == pytest.approx(error, rel=1e-3)

    # Other data is put on the scale of the training rows, not on its own.
    write_houses("other.csv", 20, seed=2)
    again = json.loads(cli("evaluate", "run", "data.path=other.csv", "--json").out)
    assert again == pytest.approx(metrics)


def test_a_column_of_words_is_classified_and_the_run_resumes(cli):
    write_houses("houses.csv", 60, seed=0)
    settings = amended(
        HOUSES, "data.target=Town", "task.class_weights=balanced", "trainer.duration=6"
    )
    assert "town has 2 classes: city, village" in cli(*settings, "hydra.run.dir=straight").out
    assert "val_f1" in result("straight")["metrics"]
    cli(*settings, "trainer.stop_at=3", "hydra.run.dir=run")
    cli("resume", "run")
    assert_same_run("run", "straight")
    Path("new.csv").write_text("size,town,price\n50,hamlet,1")
    refusal = cli("evaluate", "run", "+data.extra_val.new=new.csv", status=2).err
    assert "new.csv, row 2: town is 'hamlet', and not one of city, village" in refusal


def test_only_the_training_rows_set_the_scale_and_empty_cells_are_marked(caplog):
    Path("v.csv").write_text("x,w,y\n1000,new,0.5\nNA,a,0.5")
    feed = load("x,w,y\n1,a,0.5\n,b,1.5\n5,,2.5\n9,a,\n", val_path="v.csv")
    assert "y is empty in 1 rows, which are left out. The first is t.csv, row 5" in caplog.text
    inputs, _ = feed.fetch("train", 0, np.arange(3))
    assert inputs.tolist() == [[-1, 0, 1, 0], [0, 1, 0, 1], [1, 0, 0, 0]]
    inputs, _ = feed.fetch("val", 0, np.arange(2))
    assert inputs.tolist() == [[498.5, 0, 0, 0], [0, 1, 1, 0]]


@pytest.mark.parametrize(
    ("targets", "classes"),
    [("10 2 10 2.0", ("2", "10")), ("1 2 3 4", None), (".5 .5 1 1", None), ("b a b b", ("a", "b"))],
)
def test_words_and_a_few_whole_numbers_are_classes(targets, classes):
    rows = "".join(f"{x},{y}\n" for x, y in enumerate(targets.split()))
    assert load(f"x,y\n{rows}").info.classes == classes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x;y\n1,5;1\n2,5;2\n", "t.csv, row 2: x is '1,5', in a column of numbers"),
        ("x,y\n1,1\n2,2\nbig,3\n", "t.csv, row 4: x is 'big', in a column of numbers"),
        ("x,y\n1,$5\n2,$6\n", r"t.csv, row 2: y is '\$5'"),
        ("x,y\n1,.5\n2,2\n4,3\nTotal,5.5\n", "t.csv, row 5: holds the sums of the other rows"),
        ("x,z\n1,1\n", "target: t.csv has no column y. Its header gives: x, z"),
    ],
)
def test_a_cell_that_could_be_misread_is_named(text, message):
    with pytest.raises(InputError, match=message):
        load(text)
