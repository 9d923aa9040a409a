"""The fast solver's step budget, restarts and early stopping."""

import math

import pytest
import torch
from torch import nn

from cw_core import attack


class DeadReluModel(nn.Module):
    """The gradient at grey points to a distant boundary. An inactive ReLU hides a nearer one."""

    def forward(self, images):
        values = images.flatten(1) - 128 / 255
        linear_term, relu_term = values[:, :8].sum(1), 20 * (values[:, 8] - 0.02).relu()
        return torch.stack([torch.full_like(linear_term, 3), linear_term + relu_term], 1)


def get_step_counts(result):
    return torch.tensor([trace.steps for trace in result.trace])


@pytest.mark.parametrize("norm", ["l2", "l0", "linf"])
def test_step_budget_is_exact_and_distance_is_monotonic_in_it(load_cached_model, digits, norm):
    model, budgets = load_cached_model("mnist-robust"), [3, 6, 10, 13, 31, 47, 62, 95, 131]
    results = [attack(model, digits[:2], 3, norm, steps=budget) for budget in budgets]
    assert [int(get_step_counts(result).max()) for result in results] == budgets
    distances = torch.stack([result.distance.nan_to_num(math.inf) for result in results])
    assert (distances[1:] <= distances[:-1]).all()
    assert distances[-1].isfinite().all()


def test_early_stopping_equals_a_budget_of_the_same_step_count(mnist, digits):
    default_result = attack(mnist, digits[:1], 3)
    budgeted_result = attack(mnist, digits[:1], 3, steps=default_result.trace[0].steps)
    assert torch.equal(default_result.adversarial, budgeted_result.adversarial)


@pytest.mark.parametrize(("norm", "max_ratio"), [("l2", 1.15), ("linf", 1.05), ("l0", 1.3)])
@pytest.mark.slow
def test_robust_model_gets_more_steps(load_cached_model, mnist, digits, norm, max_ratio):
    robust_model, x = load_cached_model("mnist-robust"), digits[:3]
    standard_result, robust_result = (attack(m, x, None, norm) for m in (mnist, robust_model))
    robust_steps = get_step_counts(robust_result)
    assert get_step_counts(standard_result).sum() < robust_steps.sum()
    assert robust_steps.max() <= 500
    reference_result = attack(robust_model, x, None, norm, steps=800)
    assert robust_result.distance.mean() <= max_ratio * reference_result.distance.mean()


@pytest.mark.parametrize(("norm", "expected"), [("l2", 0.171), ("linf", 0.122), ("l0", 1)])
def test_restart_escapes_a_local_minimum(norm, expected):
    result = attack(DeadReluModel(), torch.full((1, 1, 12, 12), 128 / 255), 1, norm)
    assert float(result.distance) == pytest.approx(expected, rel=0.05)


@pytest.mark.slow
def test_failure_runs_to_the_step_limit_unless_only_kappa_is_unreachable():
    x = torch.full((1, 1, 12, 12), 128 / 255)
    two_pixel_mask = torch.arange(144).view(12, 12) < 2  # too few to change the class
    masked_result = attack(DeadReluModel(), x, 1, mask=two_pixel_mask)
    assert not masked_result and masked_result.trace[0].steps >= 1500
    high_kappa_result = attack(DeadReluModel(), x, 1, kappa=99)
    assert not high_kappa_result and high_kappa_result.margin > 0
    assert high_kappa_result.trace[0].steps < 500


def test_pixel_count_never_increases_over_successful_l0_rounds(mnist, digits):
    rounds = attack(mnist, digits[:1], 3, "l0", steps=260).trace[0].rounds
    pixel_counts = [int(l0_round.allowed.sum()) for l0_round in rounds if l0_round.success]
    assert len(pixel_counts) > 3 and pixel_counts == sorted(pixel_counts, reverse=True)
