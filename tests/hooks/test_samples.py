"""Hooks that look at the evaluated model, and log images and texts."""

import io

import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import harness
from tests.support import NOISY, assert_same_run

SAMPLER = "+hooks.a_sampler._target_=tests.hooks.test_samples.Sampler"
TEXT = "<b>*not* markup</b>"


class Sampler(harness.Hook):
    reports_only = True

    def on_step_end(self, engine):
        if engine.step % 5:
            return
        with engine.evaluating() as model:
            torch.save(model(torch.ones(2, 1, 8, 8)), engine.folder / f"seen-{engine.step}.pt")
            engine.log_image("val/ramp", torch.tensor([[0, 0.2, engine.step / 20]]))
            engine.log_text("words", f"{TEXT}\n{torch.rand(())}")


def test_a_hook_sees_the_averaged_model_in_eval_mode_and_disturbs_nothing(train):
    # The average comes after the sampler among the hooks.
    run = [*NOISY, "+hooks.average._target_=harness.hooks.WeightAverage"]
    sampled = train("sampled", SAMPLER, *run)
    expected = harness.load_model(sampled)(torch.ones(2, 1, 8, 8))
    assert torch.equal(torch.load(sampled / "seen-20.pt"), expected)
    assert_same_run(sampled, train("plain", *run))


def test_tensorboard_has_each_sample_once_after_a_resume(train, cli):
    run = train("run", SAMPLER, "trainer.stop_at=12")
    cli("resume", run)
    events = EventAccumulator(str(run / "tensorboard"), {"images": 0}, purge_orphaned_data=False)
    images = events.Reload().Images("val/ramp")
    assert [image.step for image in images] == [5, 10, 15, 20]
    assert list(Image.open(io.BytesIO(images[-1].encoded_image_string)).tobytes()) == [0, 51, 255]
    texts = [event.tensor_proto.string_val[0].decode() for event in events.Tensors("words")]
    assert len(texts) == 4 and texts[0].startswith(f"    {TEXT}\n    0.")


def test_an_image_with_its_channels_last_is_refused():
    from harness.engine.images import encode_png

    with pytest.raises(RuntimeError, match=r"not \(8, 8, 3\)"):
        encode_png(torch.zeros(8, 8, 3))
