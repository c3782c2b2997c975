"""Score saved weights. Overrides may point to other data."""

from __future__ import annotations

import json

from harness.build import Plan, build_model
from harness.cli.arguments import Parser, app_for, path, refuse_sweeps
from harness.cli.summary import metrics_line
from harness.config.overrides import key_of
from harness.errors import InputError
from harness.process import as_launched, load_torch
from harness.runs.folder import RunFolder
from harness.runs.settings import under
from harness.shell import short

_TAKE_EFFECT = (
    "data",
    "task",
    "trainer.device",
    "trainer.precision",
    "trainer.micro_batch_size",
    "trainer.threads",
)


def run(arguments: list[str]) -> int:
    parser = Parser("evaluate", __doc__)
    parser.add_argument("source", type=path, metavar="CHECKPOINT_OR_DIR")
    parser.add_argument(
        "--best", action="store_true", help="the folder's best checkpoint, not its last"
    )
    parser.add_argument("--json", action="store_true", help="print the metrics as JSON")
    args = parser.with_overrides(arguments)
    refuse_sweeps(args.overrides)
    keys = set(map(key_of, args.overrides))
    for key in keys:
        if not under(key, _TAKE_EFFECT):
            raise InputError(
                key, f"has no effect on an evaluation. These do: {', '.join(_TAKE_EFFECT)}"
            )
        if key in ("data.crop_pad", "data.flip"):
            raise InputError(key, "has no effect on an evaluation: only training is augmented")
    if "data.val_fraction" in keys and not {"data", "data.path"} & keys:
        raise InputError("data.val_fraction", "would score examples that the model was trained on")
    load_torch()
    import torch

    from harness import saved
    from harness.engine.evaluate import score
    from harness.engine.layout import place
    from harness.engine.preflight import blamed_on_the_model
    from harness.engine.randomness import reseed
    from harness.engine.world import joined
    from harness.instantiate import blamed_on

    file, state = saved.of_a_run(args.source, args.best)
    launch, trained_on = RunFolder(file.parent.parent).launch(), state["data"]
    config = app_for(args, launch).amend(state["config"], args.overrides)
    for key in ("mean", "std"):  # other images must be normalised as the training ones were
        if key in config["data"] and config["data"][key] is None and trained_on[key]:
            config["data"][key] = list(trained_on[key])
    with as_launched(launch):
        plan = Plan(config)
        torch.set_num_threads(plan.trainer.threads or torch.get_num_threads())
        source, task, metrics = plan.source, plan.task(), dict[str, float]()
        with joined(plan.trainer.device) as world:
            with blamed_on("data"):
                feed = source.load(plan.seed, world.device)
            if (
                None not in (feed.info.classes, trained_on["classes"])
                and feed.info.classes != trained_on["classes"]
            ):
                raise InputError(
                    "data", "its classes are not the ones that the model was trained on"
                )
            model = build_model(config, trained_on["input_shape"], trained_on["num_classes"])
            saved.load_weights(model, file, state)
            place(model, feed, world.device)
            for split in ("val", "test") if feed.info.has_test else ("val",):
                reseed(plan.seed, split, device=world.device)
                with blamed_on_the_model():
                    metrics |= score(model, task, feed, split, plan.trainer, world)
    if not world.rank:
        print(json.dumps(metrics) if args.json else f"{short(file)}\n{metrics_line(metrics)}")
    return 0
