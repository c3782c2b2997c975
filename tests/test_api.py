import json
from pathlib import Path

import pytest
import torch

import harness
from harness.data import Digits
from harness.models import MLP
from harness.schedules import Cosine, Plateau
from harness.tasks import Classification
from tests.support import assert_same_run, column
from tests.user_code import Signal


def fit(folder, lr=0.1, stop_at=None, **more):
    torch.manual_seed(0)
    model = MLP((1, 8, 8), 10, width=4, dropout=0.1)
    optimizer = torch.optim.SGD(
        [{"params": model[1].parameters()}, {"params": model.head.parameters(), "lr": lr / 100}], lr
    )
    trainer = harness.Trainer(duration=100, stop_at=stop_at, device="cpu")
    outcome = harness.fit(
        model=model,
        optimizer=optimizer,
        schedule=Cosine(),
        data=Digits(),
        task=Classification(),
        trainer=trainer,
        folder=folder,
        **more,
    )
    return outcome, model, optimizer


def test_calling_fit_again_resumes_and_a_finished_run_gives_its_weights():
    assert fit("paused", stop_at=50)[0].status == "stopped"
    _, model, optimizer = fit("paused")
    fit("straight")
    assert_same_run("paused", "straight")
    assert optimizer.param_groups[1]["lr"] == pytest.approx(optimizer.param_groups[0]["lr"] / 100)
    assert torch.equal(fit("paused")[1].head.weight, model.head.weight)


def test_fit_refuses_a_changed_setting(cli):
    fit("run", stop_at=5)
    with pytest.raises(harness.InputError, match=r"optimizer.lr: is 0.1 in run, and 0.2 now"):
        fit("run", lr=0.2)
    assert "continued by its script" in cli("resume", "run", status=2).err


def test_ctrl_c_saves_and_then_interrupts_the_script():
    Path("armed").touch()
    with pytest.raises(KeyboardInterrupt):
        fit("run", hooks={"signal": Signal(7, "SIGINT")})
    assert Path("run/checkpoints/step-00000008.pt").exists()


def test_a_tensor_rate_stays_the_same_tensor_and_the_peak_is_unharmed():
    for stop_at in (50, None):
        rate, model = torch.tensor(0.125), MLP((1, 8, 8), 10)
        optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
        trainer = harness.Trainer(duration=100, stop_at=stop_at, device="cpu")
        harness.fit(
            model=model,
            optimizer=optimizer,
            schedule=Cosine(),
            data=Digits(),
            task=Classification(),
            trainer=trainer,
            folder="run",
        )
        assert optimizer.param_groups[0]["lr"] is rate and optimizer.defaults["lr"] == 0.125
    assert column("run", "lr")[50] == pytest.approx(0.0625)


def scheduled(schedule):
    groups = [{"params": [torch.zeros(1)]}, {"params": [torch.zeros(1)], "lr": 0.001}]
    return harness.ScheduledLR(
        torch.optim.SGD(groups, lr=0.1), schedule, "10ep", steps_per_epoch=10
    )


def test_a_schedule_is_a_torch_scheduler_that_can_be_set_to_any_step():
    scheduler = scheduled(Cosine(warmup_steps=20))
    assert isinstance(scheduler, torch.optim.lr_scheduler.LRScheduler)
    assert scheduler.get_last_lr() == pytest.approx([0.005, 0.00005])
    scheduler.step()
    assert scheduler.optimizer.param_groups[0]["lr"] == pytest.approx(0.01)
    scheduler.set_step(60)
    assert scheduler.get_last_lr() == pytest.approx([0.05, 0.0005])


def test_a_schedulers_state_goes_through_a_json_file():
    first, second = (scheduled(Plateau(schedule=Cosine(), patience=0)) for _ in range(2))
    first.set_step(50)
    first.observe(1), first.observe(1)
    first.save("state.json")
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    second.load("state.json")
    assert json.loads(Path("state.json").read_text())["step"] == 50
    assert [group["lr"] for group in second.optimizer.param_groups] == pytest.approx(
        [0.025, 0.00025]
    )
