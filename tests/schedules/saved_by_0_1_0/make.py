"""Save schedulers as users do, and the rates that followed. Run it with release 0.1.0 installed."""

import json
import pickle
from functools import partial
from pathlib import Path

import torch

from harness import ScheduledLR
from harness import schedules as s
from harness.version import VERSION

assert VERSION == "0.1.0"
FOLDER = Path(__file__).parent

ARGUMENTS = {
    "Chain": {"phases": [{"schedule": s.Constant(), "duration": 2}, {"schedule": s.Linear()}]},
    "Explicit": {"phases": [[0.1, "1ep"], [0.01, "50%"]]},
    "Noam": {"warmup_steps": 3, "dim": 16},
    "Product": {"schedules": [s.Cosine(), s.Exponential(gamma=0.9)]},
    "Repeat": {"schedule": s.Linear(), "period": 3},
    "Torch": {"factory": partial(torch.optim.lr_scheduler.StepLR, step_size=3)},
}
names = [name for name in s.__all__ if name not in ("Curve", "Frame", "Schedule")]
schedules = [getattr(s, name)(**ARGUMENTS.get(name, {})) for name in names]
(FOLDER / "schedules.pkl").write_bytes(pickle.dumps(schedules))
curves = {}
for name, schedule in zip(names, schedules, strict=True):
    curve = schedule.bind(8, peak=0.1, steps_per_epoch=2)
    curves[name] = [curve(k) for k in range(8)]

# No group has the default rate, one has a schedule of its own, and the weight decay is scheduled.
groups = [
    {"params": [torch.zeros(1)], "lr": 0.1},
    {"params": [torch.zeros(1)], "lr": 0.01, "weight_decay": 0.005, "name": "head"},
]
schedule = s.Plateau(
    schedule=s.OneCycle(),
    patience=1,
    groups={"head": s.Linear()},
    fields={"weight_decay": s.Cosine()},
)
scheduler = ScheduledLR(torch.optim.AdamW(groups), schedule, "4ep", steps_per_epoch=4)
for _ in range(8):  # on a flat metric, it stops after one cut and on the way to the next
    scheduler.step()
    scheduler.observe(1.0)
torch.save(scheduler, FOLDER / "scheduler.pt")
states = {"optimizer": scheduler.optimizer.state_dict(), "scheduler": scheduler.state_dict()}
torch.save(states, FOLDER / "state_dicts.pt")

continued = []
for _ in range(6):
    scheduler.step()
    scheduler.observe(1.0)
    for group in scheduler.optimizer.param_groups:
        continued += [group["lr"], group["betas"][0], group["weight_decay"]]
(FOLDER / "expected.json").write_text(json.dumps({"curves": curves, "continued": continued}) + "\n")
