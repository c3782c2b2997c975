"""The tests that need a GPU. `HARNESS_TEST_DEVICE` names it, as `scripts.gpu_check` does."""

import os

import pytest

from tests.pretrained.conftest import tiny_gpt  # noqa: F401
from tests.support import NOISY, assert_same_run, column, result

DEVICE = os.environ.get("HARNESS_TEST_DEVICE")
THERE = f"trainer.device={DEVICE}"
RESNET = ["model=resnet20", "data.crop_pad=1", "data.flip=true", "optimizer=sgd"]
RESNET += ["optimizer.lr=0.001"]

pytestmark = pytest.mark.skipif(not DEVICE, reason="scripts.gpu_check runs these")


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_each_precision_follows_the_cpu_across_a_resume(cli, train, precision):
    # In tiny batches fp16 overflows and skips updates, and batch norm magnifies the difference.
    common = [*RESNET, "data.limit=256", "data.batch_size=64"]
    run = train("run", *common, f"trainer.precision={precision}", THERE, "trainer.stop_at=7")
    cli("resume", run)
    assert column(run, "loss") == pytest.approx(column(train("cpu", *common), "loss"), rel=0.025)


@pytest.mark.parametrize("extra", [[], ["trainer.micro_batch_size=3"]])
def test_a_compiled_model_follows_the_cpu_across_a_resume(cli, train, extra):
    run = train("run", *extra, "trainer.compile=true", THERE, "trainer.stop_at=7")
    cli("resume", run)
    assert column(run, "loss") == pytest.approx(column(train("cpu", *extra), "loss"), rel=1e-3)


@pytest.mark.parametrize("model", [RESNET, [*NOISY, "hooks=[average,spike_guard]"]])
def test_a_deterministic_run_resumes_to_the_bit(cli, train, model):
    common = [*model, THERE, "trainer.deterministic=true"]
    cli("resume", train("run", *common, "trainer.stop_at=7"))
    assert_same_run("run", train("straight", *common))


def test_a_padded_fine_tune_follows_the_cpu(cli, tiny_gpt):  # noqa: F811
    common = [*tiny_gpt, "model.lora.r=2", "trainer.micro_batch_size=3", "trainer.tf32=false"]
    cli(*common, THERE, "hydra.run.dir=run")
    cli(*common, "trainer.device=cpu", "hydra.run.dir=cpu")
    assert result("run")["metrics"] == pytest.approx(result("cpu")["metrics"], rel=1e-3)
