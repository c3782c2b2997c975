"""Draw docs/images/gallery.png: every scheduler option, through the same code as `preview`."""

from __future__ import annotations

import math
from pathlib import Path

from matplotlib.axes import Axes

from harness.config import CONF
from harness.config.app import App
from harness.store.plot import picture

GALLERY = Path(__file__).parents[1] / "docs/images/gallery.png"
COLUMNS = 5

# Overrides for the options that need some, or whose defaults would show little.
SHOWN_WITH = {
    "cifar_explicit": "trainer.duration=400ep",
    "explicit": "scheduler.phases=[[0.001,10%],[0.003,50%],[0.0005,40%]]",
    "torch": "scheduler.factory._target_=torch.optim.lr_scheduler.CyclicLR "
    "+scheduler.factory.base_lr=3e-4 +scheduler.factory.max_lr=3e-3 "
    "+scheduler.factory.step_size_up=100",
    "diffusers": "scheduler.name=cosine_with_restarts scheduler.num_cycles=2 "
    "scheduler.warmup_steps=10%",
    "ai_toolkit": "scheduler.name=linear",
    "pydgn_cosine": "scheduler.warmup_steps=4ep",
}
REMARKS = {
    "torch": "CyclicLR",
    "diffusers": "with restarts",
    "ai_toolkit": "linear",
    "plateau": "flat metric",
}


def rates_of(app: App, name: str) -> list[float]:
    """Return a scheduler option's rate at each update, under a metric that never improves."""
    overrides = [f"scheduler={name}", *SHOWN_WITH.get(name, "").split()]
    plan = app.job(app.compose(overrides)).plan()
    scheduler = plan.scheduler()
    steps_per_epoch = plan.units.epoch_length("")
    rates = []
    for step in range(scheduler.clock.total):
        if step > 0 and step % steps_per_epoch == 0:
            scheduler.observe(step, 1.0)
        rates.append(scheduler.values(step)["lr"])
    return rates


def draw_panel(axes: Axes, name: str, rates: list[float]) -> None:
    """Draw one option's rates, with ticks at its length and its peak."""
    title = f"{name} ({REMARKS[name]})" if name in REMARKS else name
    peak = max(rates)
    axes.plot(rates)
    axes.set(title=title, ylim=(0, 1.1 * peak))
    axes.set(xticks=[0, len(rates)], yticks=[0, float(f"{peak:.3g}")])


def main() -> None:
    """Draw a panel for each option but `custom`, which has no curve of its own."""
    app = App()
    options = {path.stem for path in (CONF / "scheduler").glob("*.yaml")}
    names = sorted(options - {"custom"})
    with picture(GALLERY, 12, 9, dpi=90) as figure:
        panels = figure.subplots(math.ceil(len(names) / COLUMNS), COLUMNS).flatten()
        for axes, name in zip(panels, names, strict=False):
            draw_panel(axes, name, rates_of(app, name))
        for axes in panels[len(names) :]:
            axes.remove()


if __name__ == "__main__":
    main()
