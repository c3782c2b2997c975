"""The examples that the docs quote, run as a user runs them."""

import re
import shutil
import signal
from pathlib import Path

import pytest

from tests.forking import fork
from tests.support import ROOT, assert_same_run, column, finish, hook, result

WSD = [0.001 * min(k + 1, 10) * min(1, (60 - k) / 12) for k in range(60)]
QUOTED_EXAMPLE = re.compile(r"\]\(\.\./(examples/\S+)\):\n\n```\w+\n(.*?)```", re.DOTALL)
"""A link to an example, and the block of code that follows it."""


def run_example(path):
    """Run a script of examples/ as `python` would, and return its output."""
    script = ROOT / "examples" / path
    return finish(fork(module=script.stem, path=script.parent))


@pytest.mark.parametrize(
    ("name", "steps"), [("lightning", range(60)), ("transformers", [*range(60), *range(30, 60)])]
)
def test_other_trainers_apply_the_schedule_across_a_resume(name, steps):
    seen = re.findall(r"^lr (\d+) (\S+)$", run_example(f"with_{name}.py"), re.MULTILINE)
    assert [int(step) for step, _ in seen] == list(steps)
    assert [float(rate) for _, rate in seen] == pytest.approx([WSD[k] for k in steps])


def test_an_own_model_and_dataset_train_are_killed_and_resume_from_anywhere():
    shutil.copytree(ROOT / "examples/regression", "mine")
    command = ["--config-dir", "conf", "experiment=waves", hook("Signal", step=300, name="SIGKILL")]
    finish(fork(*command, "hydra.run.dir=../straight", cwd="mine"))
    Path("mine/armed").touch()
    finish(fork(*command, "hydra.run.dir=../killed", cwd="mine"), -signal.SIGKILL)
    assert "resuming at step" in finish(fork("resume", "killed"))
    assert_same_run("killed", "straight")
    assert result("killed")["metrics"]["val_loss"] < 0.01


def test_the_same_run_without_hydra():
    run_example("regression/without_hydra.py")
    assert result("outputs/waves")["metrics"]["val_loss"] < 0.01


def test_a_script_with_loaders_moves_to_fit():
    run_example("regression/with_loaders.py")
    assert result("outputs/loaders")["step"] == 40 * 512 // 32
    assert result("outputs/loaders")["metrics"]["val_loss"] < 0.01


def experiment(name, monkeypatch):
    """Return the arguments that choose the experiment of an example's folder."""
    monkeypatch.syspath_prepend(ROOT / "examples" / name)
    return [f"--config-dir={ROOT}/examples/{name}/conf", f"experiment={name}"]


def test_the_autoencoder_trains_as_its_preview_shows(cli, monkeypatch):
    arguments = experiment("autoencoder", monkeypatch)
    said = cli("preview", *arguments, "--csv=preview.csv", "--plot=preview.png")
    assert "lr_discriminator" in said.out and "discriminator starts" in said.out
    cli(*arguments, "hydra.run.dir=run")
    cooldown = [0.001 * (600 - k) / 120 for k in range(480, 600)]
    assert column("run", "lr_discriminator") == pytest.approx([0] * 200 + [0.001] * 280 + cooldown)
    for name in ("lr", "lr_discriminator"):
        assert column("run", name) == column(".", name, "preview.csv")
    errors = column("run", "val_error", "evals.csv")
    assert errors[-1] < errors[0]
    assert len(list(Path("run/samples").glob("decoded-*.png"))) == 6


def test_the_token_budget_trains_for_whole_epochs(cli, monkeypatch):
    cli(*experiment("token_budget", monkeypatch), "hydra.run.dir=run")
    assert column("run", "epoch", "evals.csv") == [1, 2, 3, 4, 5, 6]
    assert result("run")["metrics"]["val_loss"] < 0.2  # a guess has 2.77


def test_fine_tuning_a_hugging_face_model(cli, monkeypatch):
    """With a tiny model saved in a folder, so that it needs no network."""
    import transformers

    config = transformers.GPT2Config(
        vocab_size=384, n_embd=16, n_layer=1, n_head=1, tokenizer_class="ByT5Tokenizer"
    )
    transformers.GPT2LMHeadModel(config).save_pretrained("tiny")
    transformers.ByT5Tokenizer().save_pretrained("tiny")
    Path("book.txt").write_text("to be or not to be " * 400)
    monkeypatch.syspath_prepend(ROOT / "examples/distilgpt2")
    cli(
        f"--config-dir={ROOT}/examples/distilgpt2/conf",
        "experiment=finetune",
        "data.train.path=book.txt",
        "model.pretrained_model_name_or_path=tiny",
        "optimizer.lr=0.01",
        "hydra.run.dir=run",
    )
    losses = column("run", "val_loss", "evals.csv")
    assert len(losses) == 4 and losses == sorted(losses, reverse=True)


def test_code_in_the_docs_is_that_of_the_examples():
    quoted = 0
    for page in (ROOT / "docs").glob("*.md"):
        for name, code in QUOTED_EXAMPLE.findall(page.read_text()):
            assert " ".join(code.split()) in " ".join((ROOT / name).read_text().split()), name
            quoted += 1
    assert quoted >= 3


def snippet(page, word):
    """Return the one block of Python on a page of the docs that has `word` in it."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    (code,) = (block for block in blocks if word in block)
    return code


def test_the_documented_task_hook_and_schedule_plug_in_as_their_comments_say(train, monkeypatch):
    code = snippet("your-own.md", "class Harmonic")
    Path("mine.py").write_text(code)
    monkeypatch.syspath_prepend(Path.cwd())
    comments = re.findall(r"^class .*# (.*)", code, re.MULTILINE)
    run = train("run", *" ".join(comments).split())
    assert column(run, "lr")[:3] == pytest.approx([0.003, 0.0015, 0.001])
    assert min(column(run, "head_norm")) > 0 and set(result(run)["metrics"]) == {"val_loss"}


def test_the_documented_arrays_are_learned(cli):
    exec(snippet("data.md", "numpy.savez"), {})
    cli(
        "data=arrays", "data.path=mine.npz", "model=mlp", "trainer.duration=60", "hydra.run.dir=run"
    )
    assert result("run")["test"]["test_accuracy"] > 0.9


def test_the_documented_chat_is_one_of_the_sample_chats():
    (line,) = re.findall(r"```json\n(.*)\n```", (ROOT / "docs/finetuning.md").read_text())
    assert line in (ROOT / "examples/chats.jsonl").read_text().splitlines()


def test_the_documented_library_use_runs():
    names = {}
    exec(snippet("schedules.md", "ScheduledLR"), names)
    assert names["scheduler"].last_epoch == 500
