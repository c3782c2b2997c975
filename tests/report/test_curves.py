from pathlib import Path

import pytest

from harness.store import curves


@pytest.mark.pictures
def test_a_picture_shows_nothing_of_the_job_before(train):
    groups = "+optimizer.groups={head:{match:head.*,lr_scale:10}}"
    curves._panels.cache_clear()
    train("first")
    train("other", groups, "optimizer.lr=0.3", "trainer.duration=50")
    train("again")
    assert Path("again/curves.png").read_bytes() == Path("first/curves.png").read_bytes()


def test_a_further_optimizers_loss_is_drawn_even_below_zero():
    rows = [f"{step},0,0.1,2,1,0.2,{1 - step},7" for step in range(9)]
    header = "step,epoch,lr,loss,elapsed,lr_critic,loss_critic,loss_part"
    Path("steps.csv").write_text("\n".join([header, *rows, ""]))
    Path("evals.csv").write_text("step,epoch\n")
    curves.draw_curves(Path(), 9, "val_loss")
    _, panel = curves._panels(2, False)
    assert [line.get_label() for line in panel.lines] == ["training", "loss_critic"]
    assert panel.get_ylim()[0] < -7
    assert all(tick.is_integer() for tick in panel.get_xticks())
