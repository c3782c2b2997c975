"""A run's TensorBoard folder, as TensorBoard's own readers see it across a resume."""

import shutil

import pytest
import torch
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
from torch.utils.tensorboard import SummaryWriter

from harness import Hook


class Pictures(Hook):
    """Writes an image into the run's TensorBoard folder at each evaluation."""

    reports_only = True

    def on_eval_end(self, engine, metrics):
        with SummaryWriter(engine.folder / "tensorboard") as writer:
            writer.add_image("sample", torch.zeros(3, 2, 2), engine.step)


def steps(events):
    return [event.step for event in events]


@pytest.mark.parametrize("loses_updates", [False, True])
def test_a_users_images_outlast_a_resume_and_each_scalar_shows_once(cli, train, loses_updates):
    pictures = "+hooks.pictures={_target_:tests.hooks.test_tensorboard.Pictures}"
    run = train("run", pictures, "trainer.eval_every=4", "trainer.stop_at=8")
    if loses_updates:  # as after a kill, the events go further than the last checkpoint
        shutil.copytree(run, "earlier", ignore=shutil.ignore_patterns("tensorboard"))
        cli("resume", run, "trainer.stop_at=11")
        (run / "tensorboard").rename("earlier/tensorboard")
        shutil.rmtree(run)
        shutil.move("earlier", run)
    folder = str(run / "tensorboard")
    keep_all = {"scalars": 0, "images": 0}
    live = plugin_event_accumulator.EventAccumulator(folder, tensor_size_guidance=keep_all).Reload()
    cli("resume", run)

    live.Reload()
    assert steps(live.Tensors("sample"))[:2] == [4, 8]
    assert steps(live.Tensors("loss")) == list(range(20))
    assert steps(live.Tensors("val_loss")) == [4, 8, 12, 16, 20]
    fresh = event_accumulator.EventAccumulator(folder, keep_all).Reload()
    assert steps(fresh.Images("sample")) == [4, 8, 12, 16, 20]
    assert steps(fresh.Scalars("loss")) == list(range(20))
    assert steps(fresh.Scalars("val_loss")) == [4, 8, 12, 16, 20]
