"""Logs that the real Trainer, Lightning and TensorBoard write, against the rates that they used."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.tensorboard import SummaryWriter

from harness import InputError
from harness.advice.forecast.log_options import LogOptions
from harness.advice.forecast.sources import read_sources
from harness.schedules import Explicit
from tests.support import ROOT, column

UPDATES = 40


def read_curve(source, **options):
    (curve,) = read_sources([source], LogOptions(**options))
    return curve


def repeated_rates(source, length=UPDATES, steps_per_epoch=None, **keys):
    curve = Explicit(file=source, **keys).bind(length, steps_per_epoch=steps_per_epoch)
    return [curve(k) for k in range(length)]


class Line(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(x) - labels).square().mean()}


def run_trainer(folder, eval_sets=None, **arguments):
    """Train with transformers. Returns the Trainer, the rates it used, and its losses by update."""
    import transformers

    rates = []
    losses = {}

    class Record(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, optimizer, **_):
            rates.append(optimizer.param_groups[0]["lr"])

        def on_evaluate(self, args, state, control, metrics, **_):
            losses.setdefault(len(rates) - 1, metrics.get("eval_loss"))

    rows = [{"x": x, "labels": 3 * x + 1} for x in torch.linspace(-1, 1, 80)[:, None]]
    settings = {"logging_steps": 1, "eval_strategy": "steps", "eval_steps": 8} | arguments
    trainer = transformers.Trainer(
        Line(1, 1),
        transformers.TrainingArguments(
            folder,
            max_steps=UPDATES,
            learning_rate=0.01,
            warmup_steps=10,
            save_steps=8,
            disable_tqdm=True,
            use_cpu=True,
            **settings,
        ),
        train_dataset=rows,
        eval_dataset=dict.fromkeys(eval_sets, rows[:8]) if eval_sets else rows[:8],
        callbacks=[Record()],
    )
    trainer.train()
    return trainer, rates, losses


def test_the_trainers_state_and_events_give_each_updates_rate_and_loss():
    trainer, rates, losses = run_trainer("run", report_to="tensorboard", eval_on_start=True)
    del losses[-1]  # that of the untrained model
    trainer.evaluate([{"x": torch.ones(1), "labels": torch.full((1,), 99.0)}])  # another set's

    # The folder has checkpoints 8 to 40, of which 8 is the last by name.
    sources = ["run", "run/checkpoint-40/trainer_state.json", "run/runs"]
    for source in [*sources, "run/trainer_state.json"]:
        if source not in sources:
            trainer.save_state()
        curve = read_curve(source)
        assert curve.rates == pytest.approx(rates)
        assert curve.steps.tolist() == list(losses) == [7, 15, 23, 31, 39]
        assert curve.losses == pytest.approx(list(losses.values()))
        assert (curve.split, curve.steps_per_epoch) == ("validation", 10)
        assert repeated_rates(source) == pytest.approx(rates)
    assert repeated_rates("run") == rates

    # Before 4.51 the Trainer logged the next update's rate, and before 4.50 it lacked this key.
    state = json.loads(Path("run/trainer_state.json").read_text())
    del state["best_global_step"]
    for row in state["log_history"]:
        if "learning_rate" in row:
            row["learning_rate"] = [*rates, 0][row["step"]]
    Path("old.json").write_text(json.dumps(state))
    assert repeated_rates("old.json") == rates


def test_a_trainers_sparse_log_gives_its_warmup_and_its_bare_loss_is_a_training_loss(cli, train):
    trainer, rates, _ = run_trainer("run", logging_steps=4, eval_strategy="no")
    trainer.save_state()  # with a last row whose `train_loss` is the whole run's mean
    curve = read_curve("run")
    assert (curve.metric, curve.split, len(curve.losses)) == ("loss", "training", 10)

    # The peak, at update 10, was not logged. The highest logged rate is that of update 11.
    expected = np.minimum(rates, rates[11])
    assert curve.rates == pytest.approx(expected)
    repeat = train("repeat", "scheduler=explicit", "scheduler.file=run", "trainer.duration=40")
    assert column(repeat, "lr") == pytest.approx(expected)
    assert repeated_rates("run", interpolate=False)[3:8] == [rates[3]] * 4 + [rates[7]]

    Path("run/trainer_state.json").unlink()
    Path("run/checkpoint-40/trainer_state.json").unlink()
    command = ["resume", repeat]
    assert "scheduler.file: the content has changed" in cli(*command, status=2).err


def test_one_of_several_evaluation_sets_is_chosen_by_the_printed_flag():
    run_trainer("run", eval_sets=["wiki", "my code"])
    with pytest.raises(
        InputError,
        match=r"eval_wiki_loss.*--metric 'eval_my code_loss'|"
        r"eval_my code_loss.*--metric eval_wiki_loss",
    ):
        read_curve("run")
    assert len(read_curve("run", metric="eval_my code_loss").losses) == 5
    assert read_curve("run", metric="loss").split == "training"


@pytest.mark.parametrize("interval", ["step", "epoch"])
def test_lightnings_table_and_events_give_each_updates_rate_and_loss(interval):
    import lightning
    from lightning.pytorch import callbacks, loggers

    rates = []
    losses = []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.line = Line(1, 1)

        def training_step(self, x):
            rates.append(self.optimizers().param_groups[0]["lr"])
            loss = self.line(x, 3 * x)["loss"]
            self.log("loss", loss, on_epoch=True)
            return loss

        def validation_step(self, x):
            losses.append(self.line(x, 3 * x)["loss"].item())
            self.log("val_loss", losses[-1])

        def configure_optimizers(self):
            groups = [{"params": [parameter]} for parameter in self.parameters()]
            optimizer = torch.optim.AdamW(groups, lr=0.01)
            scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda k: 1 - k / 50)
            return [optimizer], [{"scheduler": scheduler, "interval": interval}]

    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=4,
        log_every_n_steps=2,
        num_sanity_val_steps=0,
        logger=[loggers.CSVLogger("table"), loggers.TensorBoardLogger("events")],
        callbacks=[callbacks.LearningRateMonitor(log_momentum=True)],
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    inputs = torch.linspace(-1, 1, 10)[:, None]
    trainer.fit(
        Module(), torch.utils.data.DataLoader(inputs), torch.utils.data.DataLoader(inputs, 10)
    )

    for source in ("table", "events"):
        curve = read_curve(source)
        assert curve.name == f"{source}/lightning_logs/version_0"
        assert curve.steps.tolist() == [9, 19, 29, 39]
        assert curve.losses == pytest.approx(losses)
        assert curve.rates[1:] == pytest.approx(rates[1:])
        assert curve.steps_per_epoch == 10
        assert repeated_rates(source)[1:] == pytest.approx(rates[1:])


def write_events(folder, steps, rate, **writer_arguments):
    with SummaryWriter(folder, **writer_arguments) as writer:
        writer.add_text("note", "no number")
        writer.add_histogram("weights", torch.ones(3))
        for step in steps:
            writer.add_scalar("optim/lr", rate, step)
            writer.add_scalar("Loss/val", 100 - step + rate, step, new_style=True)  # as a tensor


def test_after_a_restart_the_later_events_count_and_a_cut_record_does_not():
    write_events("run", range(0, 30, 2), 0.5, filename_suffix=".a")
    write_events("run", range(21, 40, 2), 0.25, filename_suffix=".b")
    first, second = sorted(Path("run").iterdir(), key=lambda file: file.suffix)
    first = first.rename("run/events.out.tfevents.1.host.9")
    second = second.rename("run/events.out.tfevents.1.host.10")
    second.write_bytes(second.read_bytes()[:-5])

    curve = read_curve("run")
    assert curve.steps.tolist() == [*range(0, 21, 2), *range(21, 38, 2)]
    assert curve.rates.tolist() == [0.5] * 21 + [0.25] * 17
    assert curve.losses[10:12].tolist() == [80.5, 79.25]

    content = bytearray(first.read_bytes())
    content[len(content) // 2] ^= 1
    first.write_bytes(content)
    with pytest.raises(InputError, match=r"host\.9 is damaged"):
        read_curve("run")


def test_two_runs_in_one_folder_of_events_are_refused():
    write_events("run", range(10), 0.5)
    write_events("run", range(10), 0.25)
    with pytest.raises(InputError, match=r"starts again at 0.*name one event file"):
        read_curve("run")


def test_subfolders_of_events_are_one_run_if_they_are_its_sets():
    with SummaryWriter("keras/train") as training, SummaryWriter("keras/validation") as validation:
        for epoch in range(3):
            training.add_scalar("epoch_loss", 9, epoch, new_style=True)
            training.add_scalar("epoch_learning_rate", 2.0**-epoch, epoch, new_style=True)
            validation.add_scalar("evaluation_loss_vs_iterations", 5 - epoch, 2 * epoch + 2)
            validation.add_scalar("epoch_loss", 5 - epoch, epoch, new_style=True)
    with SummaryWriter("torch") as writer:
        for epoch in range(3):
            writer.add_scalars("Loss", {"train": 9, "val": 5 - epoch}, epoch)
            writer.add_scalar("lr", 2.0**-epoch, epoch)

    rates = [1, 1, 0.5, 0.5, 0.25, 0.25]
    for source in ("keras", "torch"):
        curve = read_curve(source, steps_per_epoch=2)
        assert curve.rates.tolist() == rates
        assert (curve.steps.tolist(), curve.losses.tolist()) == ([1, 3, 5], [5, 4, 3])
    assert repeated_rates("keras", 6, steps_per_epoch=2) == rates
    assert repeated_rates("torch", 6, steps_per_epoch=2, interval="epoch") == rates
    with pytest.raises(InputError, match="holds the logs of 2 runs"):
        repeated_rates(".")


def test_the_whole_way_from_the_trainers_pilots_to_its_best_schedule(cli):
    words = np.random.default_rng(0).choice(["to ", "be ", "or ", "not "], 9000)
    Path("book.txt").write_text("".join(words))
    example = runpy.run_path(ROOT / "examples/trainer_pilots.py")["main"]
    example(["book.txt", "--steps", "40"])

    printed = cli("forecast", "trainer_pilots", "trainer.duration=50", "--optimize", "best.csv")
    assert "Fitted eval_loss of 3 curves, of up to 40 updates" in printed.out
    assert "trainer_pilots/cosine " in printed.out
    assert "ScheduledLR(optimizer, harness.schedules.Explicit(file='best.csv'), 50)" in printed.out

    example(["book.txt", "--steps", "50", "--rates", "best.csv"])
    assert repeated_rates("trainer_best", 50) == column(".", "lr", "best.csv")
