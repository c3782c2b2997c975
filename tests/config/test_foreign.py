"""Configs that come from other projects, and input that is past a limit."""

import math
import os
import resource
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest
import torch

from tests.support import column, finish, spawn


def write_option(group, content):
    """Write an option file of the user's, and return the arguments that choose it."""
    Path("conf", group).mkdir(parents=True, exist_ok=True)
    Path("conf", group, "mine.yaml").write_text(content)
    return f"{group}=mine", "--config-dir=conf"


def test_a_partial_optimizer_works_as_it_is(train):
    option = write_option("optimizer", "_target_: torch.optim.AdamW\n_partial_: true\nlr: 0.003\n")
    assert column(train("theirs", *option), "loss") == column(train("ours"), "loss")


@pytest.mark.parametrize(
    ("group", "content", "rates"),
    [
        ("scheduler", "_target_: {}.StepLR\n_partial_: true\nstep_size: 2\n", [3e-3, 3e-3, 3e-4]),
        ("scheduler", "_target_: {}.StepLR\nstep_size: 2\n", [3e-3, 3e-3, 3e-4]),
        ("scheduler", "target: {}.StepLR\nparams: {{step_size: 2}}\n", [3e-3, 3e-3, 3e-4]),
        ("scheduler", "class_path: {}.StepLR\ninit_args: {{step_size: 2}}\n", [3e-3, 3e-3, 3e-4]),
        ("optimizer", "target: torch.optim.SGD\nparams: {{lr: 0.4}}\n", [0.4, 0.3, 0.1]),
    ],
)
def test_the_lines_that_a_refusal_gives_work(train, group, content, rates):
    option = write_option(group, content.format("torch.optim.lr_scheduler"))
    train("run", *option, status=2)
    write_option(group, dedent(train.said.err.partition(":\n")[2]))
    assert column(train("run", *option, "trainer.duration=3"), "lr") == pytest.approx(rates)


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ("_target_: torch.optim.lr_scheduler.ReduceLROnPlateau\n_partial_: true", "plateau"),
        ("target: ldm.lr_scheduler.LambdaLinearScheduler\nparams: {f_max: [1]}", "ldm_linear"),
    ],
)
def test_a_class_that_has_an_option_of_its_own_is_pointed_to_it(cli, content, name):
    assert f"Use scheduler={name}" in cli(*write_option("scheduler", content), status=2).err


COSINE = [(1 + math.cos(math.pi * k / 4)) / 2 for k in range(4)]


@pytest.mark.parametrize(
    ("factory", "arguments", "rates"),
    [
        ("timm.scheduler.CosineLRScheduler", "t_initial=4", COSINE),
        ("timm.scheduler.CosineLRScheduler", "t_initial=4 t_in_epochs=false", COSINE),
        ("timm.scheduler.create_scheduler_v2", "num_epochs=4", COSINE),
        (
            "transformers.get_scheduler",
            "name=linear num_warmup_steps=2 num_training_steps=4",
            [0, 0.5, 1, 0.5],
        ),
    ],
)
def test_other_libraries_schedulers_are_replayed(cli, factory, arguments, rates):
    overrides = [f"+scheduler.factory.{argument}" for argument in arguments.split()]
    overrides += [f"scheduler.factory._target_={factory}", "optimizer.lr=1", "trainer.duration=4"]
    cli("preview", "scheduler=torch", *overrides, "--csv=out.csv")
    assert column(".", "lr", "out.csv") == pytest.approx(rates)


def test_a_misspelt_class_is_named(cli):
    error = cli("model=custom", "model._target_=tests.user_code.Frozzen", status=2).err
    assert "tests.user_code has no Frozzen. Did you mean Frozen?" in error


# In the first three, each key holds several copies of the one before. The last is just very long.
ALIASES = "a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 3}]\n" for i in range(8))
REFERENCES = "a0: x\n" + "".join(f"a{i + 1}: {f'${{a{i}}}' * 10}\n" for i in range(9))
RELATIVE = "a0: [x]\n" + "".join(f"a{i + 1}:\n" + f"- ${{..a{i}}}\n" * 10 for i in range(9))
CHAIN = "".join(f"a{i}: ${{a{i + 1}}}\n" for i in range(999)) + "a999: 1\n"


def cap_memory_and_time():
    resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
    resource.setrlimit(resource.RLIMIT_CPU, (20, 20))


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
@pytest.mark.parametrize(
    ("content", "overrides", "message"),
    [
        ("a: &a [*a]", [], "mine.yaml: the alias *a lies inside"),
        (ALIASES, [], "mine.yaml: its aliases copy more than the limit"),
        (REFERENCES + "seed: ${a9}", [], "seed: takes more than the limit"),
        (REFERENCES, ["hydra.run.dir=${a9}"], "takes more than the limit"),
        (RELATIVE + "seed: ${a9}", [], "takes more than the limit"),
        (CHAIN + "seed: ${a0}", [], "too long a chain"),
        ("seed: 0", ["scheduler=explicit", "scheduler.file=endless"], "not an ordinary file"),
        ("seed: 0", ["scheduler=explicit", "scheduler.file=huge"], "past the limit of 256 MiB"),
        ("seed: 0", ["data=arrays", "data.path=endless"], "not an ordinary file"),
        ("seed: 0", ["hooks=average", "hooks.average.refresh_batches=1e12"], "must be at most"),
        ("seed: 0", ["trainer.threads=100000"], "trainer.threads: must be at most"),
        ("seed: 0", ["-m", "seed=range(5,0)"], "seed=range(5,0): has no values"),
    ],
    ids=range(12),
)
def test_input_past_a_limit_is_refused_within_a_cap_on_memory_and_time(content, overrides, message):
    os.mkfifo("endless")
    Path("huge").touch()
    os.truncate("huge", 2**34)
    arguments = [*write_option("experiment", content), *overrides]
    process = spawn(*arguments, preexec_fn=cap_memory_and_time, stdin=subprocess.DEVNULL)
    assert message in finish(process, 2)


class WarmupPlateauDecay(torch.optim.lr_scheduler.LRScheduler):
    def get_lr(self):
        return [base / (1 + self.last_epoch) for base in self.base_lrs]


def test_a_scheduler_needs_a_metric_by_what_it_is_and_not_by_its_name(train):
    def using(target):
        return "scheduler=torch", f"scheduler.factory._target_={target}"

    train("run", *using("tests.config.test_foreign.WarmupPlateauDecay"), "optimizer.lr=0.01")
    assert column("run", "lr")[:2] == pytest.approx([0.01, 0.005])
    train("no", *using("timm.scheduler.PlateauLRScheduler"), status=2)
    assert "needs a metric" in train.said.err
