"""What a program or a spreadsheet reads holds the data alone."""

import json
import os
from pathlib import Path

import harness
from harness.cli.main import main
from harness.models import MLP
from tests.support import assert_same_run, table

HERE = "tests.cli.test_machine_output"
FORMULAS = ["=1+1", "+a", "-b", "@c", "'=d"]


class LogsFormulas(harness.Hook):
    def on_step_end(self, engine):
        engine.record.update(dict.fromkeys(FORMULAS, 2.0))

    def on_eval_end(self, engine, metrics):
        metrics["=1+1"] = 3.0


def chatty_model(input_shape=None, num_classes=None, **settings):
    print("from Python")
    os.write(1, b"from a compiled library\n")
    return MLP(input_shape=input_shape, num_classes=num_classes, **settings)


def test_evaluate_prints_the_json_alone(capfd):
    model = ["model=mlp", f"model._target_={HERE}.chatty_model"]
    assert main([*model, "data.limit=16", "trainer.duration=1", "hydra.run.dir=run"]) == 0
    capfd.readouterr()
    assert main(["evaluate", "run", "--json"]) == 0
    out, err = capfd.readouterr()
    assert "val_loss" in json.loads(out)
    assert "from Python" in err and "from a compiled library" in err


def test_a_metric_named_like_a_formula_stays_text_and_reads_back(cli, train):
    overrides = [f"+hooks.mine._target_={HERE}.LogsFormulas", "trainer.duration=4"]
    train("straight", *overrides)
    train("run", *overrides, "trainer.stop_at=2")
    cli("resume", "run")
    assert_same_run("run", "straight")
    header = Path("run/steps.csv").read_text().splitlines()[0]
    assert header.endswith(",'=1+1,'+a,'-b,'@c,''=d")
    assert [row["'=1+1"] for row in table("run/steps.csv")] == ["2.0"] * 4
    cli("report", "run", "--metric", "=1+1:max")
    assert table("report/report.csv")[0]["'=1+1"] == "3.0"
