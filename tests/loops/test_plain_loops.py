"""Each case matches its plain loop, however its batches are cut, and resumes to the same bits."""

import pytest
import torch
from torch.testing import assert_close

import harness
from harness.run.check import check_run
from harness.run.rehearsal import ScriptedRun, rehearse
from tests.commands import run_module_on_two_ranks
from tests.loops.cases import CASES, make, network, trained
from tests.support import assert_same_run, column, result, table


def plain_weights(name):
    case = make(name)
    case.plain_loop()
    return case.weights()


@pytest.mark.parametrize("name", CASES)
def test_whole_in_micro_batches_and_resumed(name, caplog):
    expected = plain_weights(name)
    assert not torch.allclose(expected, make(name).weights(), atol=0.01)
    assert_close(trained(name, "whole").weights(), expected)
    assert_close(trained(name, "cut", micro_batch_size=2).weights(), expected)
    trained(name, "paused", stop_at=2)
    trained(name, "paused", stop_at=7)
    trained(name, "paused")
    assert_same_run("paused", "whole")
    assert caplog.text == ""


def test_on_two_ranks():
    run_module_on_two_ranks("tests.loops.cases")
    for name in CASES:
        first, second = (torch.load(f"{name}-{rank}.pt") for rank in (0, 1))
        assert torch.equal(first, second), name
        assert_close(first, plain_weights(name))
        assert_same_run(f"{name}-paused", name)
    trained("autoencoder", "alone")
    for logged in ("loss_discriminator", "real_discriminator"):
        alone = [float(row[logged]) for row in table("alone/steps.csv")[4:]]
        on_ranks = [float(row[logged]) for row in table("autoencoder/steps.csv")[4:]]
        assert on_ranks == pytest.approx(alone, rel=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_check_passes(name):
    checked = check_run(ScriptedRun(lambda: make(name).fit_arguments()), rehearse)
    assert [verdict.status for verdict in checked.verdicts] == ["same"] * 4, checked


def test_epochs_of_different_lengths_keep_the_clock_true():
    sampler = make("token_budget").arguments["data"].train.batch_sampler
    lengths = [len(list(iter(sampler))) for _ in range(3)]
    assert len(set(lengths)) > 1
    trained("token_budget", "run")
    assert column("run", "epoch") == [e for e, length in enumerate(lengths) for _ in range(length)]
    assert column("run", "step", "evals.csv") == [sum(lengths[: e + 1]) for e in range(3)]


def test_with_no_validation_set_the_average_is_saved_and_nothing_is_scored():
    trained("diffusion", "run")
    averaged = harness.load_model("run", into=network(4, 3))
    weights = torch.nn.utils.parameters_to_vector(averaged.parameters())
    assert_close(weights, make("diffusion").plain_loop())
    outcome = result("run")
    assert (outcome["status"], outcome["best"], outcome["metrics"]) == ("finished", None, {})
    assert table("run/evals.csv") == []


@pytest.mark.parametrize("name", ["autoencoder", "token_budget", "diffusion"])
def test_measuring_the_pace_leaves_the_objects_untrained(name, monkeypatch):
    monkeypatch.setattr("harness.run.pace._LONGEST_REHEARSAL", 0)
    monkeypatch.setattr("harness.run.pace.Costs.updates_within", lambda *arguments: 9)
    assert_close(
        trained(name, "timed", duration="1h").weights(),
        trained(name, "counted", duration=9).weights(),
    )
