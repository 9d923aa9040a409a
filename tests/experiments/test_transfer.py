"""The transferability of adversarial examples, against controls of equal L2 norm."""

import pytest
import torch

from cw_core import attack, load_samples
from cw_core.experiments.sweeps import sweep_kappa
from cw_core.experiments.transfer import evaluate_transfer

ATTACK, SCALED_CONTROL, NOISE_CONTROL = range(3)  # the columns of a `TransferResult`


def test_transfer_rate_rises_with_kappa_and_exceeds_controls(load_cached_model, digits, targets):
    source, victim = load_cached_model("mnist-half-a"), load_cached_model("mnist-half-b")
    trials = sweep_kappa(source, digits[:12], targets[:12], [0, 10, 20])
    zero_kappa_result = trials[0].results[0]
    rates = {}
    for trial in trials:
        transfer = evaluate_transfer(victim, trial.results[0], zero_kappa_result)
        rates[trial.setting] = transfer.predicts_target[transfer.is_eligible].float().mean(0)
    assert rates[0][ATTACK] < 0.5 < rates[10][ATTACK] <= rates[20][ATTACK]
    assert rates[20][NOISE_CONTROL] < rates[20][SCALED_CONTROL] < rates[20][ATTACK]


@pytest.mark.parametrize(("model_name", "kappa"), [("mnist-robust", 15), ("cifar10", 2)])
def test_controls_match_l2_norm_of_attack(load_cached_model, model_name, kappa):
    """The norms match even if δ at κ = 0 saturates (MNIST) or is one 8-bit level (CIFAR-10)."""
    model, images = load_cached_model(model_name), load_samples(model_name)[0][:3]
    zero_kappa_result, result = (
        attack(model, images, kappa=value, steps=40) for value in (0, kappa)
    )
    l2_norms = evaluate_transfer(model, result, zero_kappa_result).l2_norm
    assert torch.allclose(l2_norms, result.compute_distances()["l2"][:, None], rtol=0.02)
