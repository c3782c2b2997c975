"""`python -m harness --help` prints this one screen of commands, keys and options."""

from __future__ import annotations

import textwrap

from harness.config import CONF

_GROUPS = ("scheduler", "optimizer", "model", "data", "task", "hooks", "experiment")
_LINE_WIDTH = 96
_INDENT = 12

_TEXT = """\
Train with learning-rate schedules.      python -m harness [COMMAND] [key=value ...]

  scheduler=noam optimizer=adamw           train (on the shipped digits, unless data= is set)
  tune model=... data=... [--budget 1]     choose the peak rate and the schedule, then train
  -m scheduler.warmup_steps=0,10,5%        sweep, then report. All cores: hydra/launcher=joblib
  preview scheduler=wsd [--csv F|--plot F] draw a schedule without training
  check model=... | resume DIR             try a config before a long job | continue a run or sweep
  branch DIR [-m] scheduler=wsd ...        go on from a saved state, on another schedule or data
  evaluate DIR | report DIR...             score saved weights | compare runs
  export DIR --out FOLDER                  write the weights as safetensors, ready to use
  forecast SOURCE... scheduler=wsd,cosine  the loss of untried schedules; --optimize F: the best
  find-lr | refine DIR --out F             a range of rates to try | derive a schedule from a run

Lengths are 500 (updates), 2ep or 5%. Common keys:
  trainer.duration  trainer.stop_at  optimizer.lr  scheduler.warmup_steps  data.batch_size
  seed  hydra.run.dir (a run's folder)  hydra.sweep.dir (a sweep's)
{options}

--cfg job lists the keys, --config-dir DIR adds your own options, COMMAND --help says more."""


def run(arguments: list[str]) -> int:
    """Print the help, with the shipped options of each config group, and return the exit status."""
    lines = []
    for group in _GROUPS:
        options = sorted(path.stem for path in (CONF / group).glob("*.yaml"))
        lines += textwrap.wrap(
            " ".join(options),
            _LINE_WIDTH,
            initial_indent=f"{group}=".ljust(_INDENT),
            subsequent_indent=" " * _INDENT,
        )
    print(_TEXT.format(options="\n".join(lines)))
    return 0
