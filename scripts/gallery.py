"""Draw docs/images/gallery.png: every scheduler option, through the same code as `preview`."""

from __future__ import annotations

from pathlib import Path

from harness.config import CONF
from harness.config.app import App
from harness.store.plot import picture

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

if __name__ == "__main__":
    app, options = App(), {path.stem for path in (CONF / "scheduler").glob("*.yaml")}
    names = sorted(options - {"custom"})
    with picture(Path(__file__).parents[1] / "docs/images/gallery.png", 12, 9, dpi=90) as figure:
        panels = figure.subplots(-(-len(names) // 5), 5).flatten()
        for axes, name in zip(panels, names, strict=False):
            overrides = [f"scheduler={name}", *SHOWN_WITH.get(name, "").split()]
            plan = app.job(app.compose(overrides)).plan()
            scheduler, rates = plan.scheduler(), []
            for k in range(scheduler.clock.total):
                if k and k % plan.units.epoch_length("") == 0:
                    scheduler.observe(k, 1.0)
                rates.append(scheduler.values(k)["lr"])
            axes.plot(rates)
            axes.set(
                title=name + (f" ({REMARKS[name]})" if name in REMARKS else ""),
                ylim=(0, 1.1 * max(rates)),
            )
            axes.set(xticks=[0, len(rates)], yticks=[0, float(f"{max(rates):.3g}")])
        for axes in panels[len(names) :]:
            axes.remove()
