"""Describe a run as it is built today, for `migrate` to compare with a stored one."""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace
from itertools import islice

from harness.checks.task import is_overridden
from harness.checks.train_state import has_custom_mode_switch
from harness.config.plan import Plan
from harness.engine.feed import BatchSplit
from harness.engine.loop import Engine
from harness.errors import InputError
from harness.hooks import WeightAverage
from harness.optim import Muon
from harness.run.training import Training
from harness.schedules.rates_file import read_rates
from harness.store import migrate
from harness.store.schema import State
from harness.store.settings import flatten
from harness.tasks.supervised import Supervised

_EXAMPLES_TO_COUNT = 256


def corrections_since(state: State, training: Training) -> list[str]:
    """Describe each change to the harness since `state` was saved that affects this run."""
    sentences: list[str] = []
    if migrate.is_outdated(state):
        sentences += migrate.corrections(state, _traits(training))
        sentences += _corrections_of_fine_tunes(training)
    elif migrate.is_before_format_3(state):
        sentences += corrections_since_format_2(training)
    return sentences


def corrections_since_format_2(training: Training) -> list[str]:
    """Describe each way in which a release of format 2 would have computed this run wrongly."""
    sentences = _corrections_of_fine_tunes(training)
    task = training.engine.task
    if isinstance(task, Supervised) and is_overridden(task, "predict"):
        traits = _traits(training)
        if is_overridden(task, "loss_count"):  # it was heeded then too
            traits = replace(traits, examples_count_unequally=False)
        sentences += migrate.corrections_of_own_predict(traits)
    return sentences


def _corrections_of_fine_tunes(training: Training) -> list[str]:
    has_auxiliary_loss = training.engine.task.engine_findings.auxiliary_loss
    model = training.components.plan.config["model"]
    return list(migrate.corrections_of_fine_tunes(model, has_auxiliary_loss))


def _traits(training: Training) -> migrate.RunTraits:
    """Collect the facts about a run that decide which of the harness's changes affect it."""
    engine = training.engine
    model = engine.model
    findings = engine.task.engine_findings
    plateau = training.scheduler.plateau
    is_averaged = any(isinstance(hook, WeightAverage) for hook in engine.hooks.values())
    has_half_weights = any(parameter.element_size() < 4 for parameter in model.parameters())
    misplaced_in_muon = engine.optimizer.misplaced() if isinstance(engine.optimizer, Muon) else []
    return migrate.RunTraits(
        fingerprints_without=engine.feed.fingerprints_without,
        examples_count_unequally=_examples_count_unequally(engine),
        shifts_labels=bool(findings.shift_labels),
        eval_modules=findings.eval_modules,
        custom_mode_switches=[n for n, m in model.named_modules() if has_custom_mode_switch(m)],
        task_has_state=bool(engine.train_state.save_task()),
        requires_grad={name: p.requires_grad for name, p in model.named_parameters()},
        misplaced_in_muon=misplaced_in_muon,
        rates_file_counters=_rates_file_counters(training.components.plan),
        plateau_watches=str(plateau.watched) if plateau else None,
        averages_half_weights=is_averaged and has_half_weights,
    )


def _examples_count_unequally(engine: Engine) -> bool:
    """Return whether validation examples differ in their number of targets, as padded ones do."""
    if "val" not in engine.feed.sizes:  # a branch may have dropped it
        return False
    counts = set()
    with closing(engine.feed.evaluate("val", BatchSplit(micro_batch_size=1))) as examples:
        for example, _ in islice(examples, _EXAMPLES_TO_COUNT):
            counts.add(float(engine.task.loss_count(example) or 0))
    return len(counts) > 1


def _rates_file_counters(plan: Plan) -> dict[str, str]:
    """Return the name of each rates file's step or epoch column, by the file's config key.

    A file that simply has one rate for every interval is left out.
    """
    settings = dict(flatten(plan.config["scheduler"], "scheduler"))
    counters = {}
    for key in plan.files():
        interval = settings.get(key.removesuffix("file") + "interval")
        by_epoch = str(interval).lower() == "epoch"
        try:
            rates = read_rates(settings[key], by_epoch, guesses_steps=plan.frame.guesses_steps)
        except InputError:  # the schedule was built, so this is a user's, with another kind of file
            continue
        if rates.places is not None:
            counters[key] = str(rates.counter)
    return counters
