"""For a linear model, the minimum distance has a closed form under every norm."""

import math

import pytest
import torch
from torch import nn

from cw_core import Paper, attack
from cw_core.baselines import baseline

INITIAL_MARGIN = 3.0  # of class 0, at x


def build_linear_case(channel_count=1, side=8):
    """Return the model, a grey image x, and the weights of class 1."""
    weights = torch.randn(channel_count * side**2, generator=torch.Generator().manual_seed(1))
    x = torch.full((1, channel_count, side, side), 128 / 255)
    layer = nn.Linear(len(weights), 2)
    layer.weight.data = torch.stack([0 * weights, weights])
    layer.bias.data = torch.tensor([0, -INITIAL_MARGIN - float(weights.sum()) * 128 / 255])
    return nn.Sequential(nn.Flatten(), layer), x, weights


def compute_optimum(weights, norm, logit_gain, side=8):
    """Return the minimum distance that raises the logit of class 1 by `logit_gain`."""
    if norm == "l2":
        return logit_gain / float(weights.norm())
    if norm == "linf":
        return math.ceil(255 * logit_gain / float(weights.abs().sum())) / 255
    gains = (weights.abs() * torch.where(weights > 0, 127, 128) / 255).view(-1, side**2).sum(0)
    return int((gains.sort(descending=True).values.cumsum(0) < logit_gain).sum()) + 1


@pytest.mark.parametrize("norm", ["l2", "linf", "l0"])
@pytest.mark.parametrize(
    ("target", "kappa", "channel_count"), [(1, 0, 1), (None, 0, 1), (1, 4, 1), (1, 9, 3)]
)
def test_fast_solver_finds_the_optimum(norm, target, kappa, channel_count):
    model, x, weights = build_linear_case(channel_count)
    optimum = compute_optimum(weights, norm, INITIAL_MARGIN + kappa)
    distance = float(attack(model, x, target, norm, kappa).distance)
    assert optimum * 0.9999 <= distance <= optimum * 1.01


@pytest.mark.parametrize("norm", ["l2", "linf", "l0"])
@pytest.mark.parametrize("side", [32, 96])
def test_untargeted_attack_finds_a_nearer_class_than_the_runner_up(norm, side):
    """The runner-up shares most of the label's weights, so its margin changes slowly."""
    generator = torch.Generator().manual_seed(0)
    x = torch.full((1, 3, side, side), 128 / 255)
    weights, difference = torch.randn(2, x.numel(), generator=generator) / side
    logits = torch.cat([torch.tensor([10.0, 6.0]), torch.linspace(-2, 2, 998)])
    features, head = nn.Linear(x.numel(), 2), nn.Linear(2, 1000)
    features.weight.data = torch.stack([weights, weights + 0.2 * difference])
    features.bias.data = -features.weight.data @ x.flatten()
    head.weight.data, head.bias.data = torch.eye(1000, 2), logits
    model = nn.Sequential(nn.Flatten(), features, head)
    optimum = compute_optimum(-weights, norm, 10 - 2, side)
    assert compute_optimum(0.2 * difference, norm, 10 - 6, side) > 2 * optimum
    assert optimum * 0.9999 <= float(attack(model, x, norm=norm).distance) <= optimum * 1.2


def test_linf_moves_values_with_a_tiny_gradient():
    """As after certified training, a few values hold most of the gradient and cannot move."""
    model, x, weights = build_linear_case(side=28)
    x[..., 0, :], weights[:28] = 0, 0
    model[1].weight.data[1, :28] = -1e6
    model[1].bias.data[1] = -100 - float(weights.sum()) * 128 / 255
    distance = float(attack(model, x, 1, "linf").distance)
    assert distance == pytest.approx(compute_optimum(weights, "linf", 100))


@pytest.mark.parametrize(("side", "kappa"), [(32, 40), (96, 400)])
def test_l0_on_a_colour_image_is_near_the_optimum(side, kappa):
    model, x, weights = build_linear_case(3, side)
    optimum = compute_optimum(weights, "l0", INITIAL_MARGIN + kappa, side)
    assert optimum <= float(attack(model, x, 1, "l0", kappa).distance) <= optimum * 1.1


@pytest.mark.parametrize(("norm", "max_ratio"), [("l2", 1.02), ("linf", 1.15), ("l0", 1.5)])
@pytest.mark.slow
def test_paper_solver_is_near_the_optimum(norm, max_ratio):
    model, x, weights = build_linear_case()
    optimum = compute_optimum(weights, norm, INITIAL_MARGIN)
    result = attack(model, x, 1, norm, solver=Paper(steps=300, learning_rate=0.02))
    assert optimum * 0.9999 <= float(result.distance) <= optimum * max_ratio


def test_c_is_the_lagrange_multiplier():
    model, x, weights = build_linear_case()
    multiplier = 2 * INITIAL_MARGIN / float(weights.norm()) ** 2
    assert float(attack(model, x, 1).c) == pytest.approx(multiplier, rel=0.1)
    result = attack(model, x.repeat(2, 1, 1, 1), 1, c=[0.6 * multiplier, 1.5 * multiplier])
    assert result.success.tolist() == [False, True]


@pytest.mark.parametrize(
    ("name", "norm", "max_ratio"),
    [
        ("FGSM", "linf", 1.001),
        ("BIM", "linf", 1.001),
        ("PGD", "linf", 1.001),
        ("PGD-L2", "l2", 1.03),
        ("Square", "linf", 1.15),
        ("DeepFool", "l2", 1.04),
        ("L-BFGS", "l2", 1.05),
        ("JSMA-F", "l0", 2),
    ],
)
def test_baseline_is_near_the_optimum(name, norm, max_ratio):
    model, x, weights = build_linear_case()
    optimum = compute_optimum(weights, norm, INITIAL_MARGIN)
    assert optimum * 0.9999 <= float(baseline(name, model, x).distance) <= optimum * max_ratio
