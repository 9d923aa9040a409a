"""The baseline attacks, and JSMA's pair selection."""

import itertools

import pytest
import torch

from cw_core import attack
from cw_core.baselines import BASELINES, baseline
from cw_core.baselines.jsma import select_best_pair
from cw_core.experiments.comparison import COMPARED_BASELINES
from tests.attacks.test_linear_optimum import INITIAL_MARGIN, build_linear_case, compute_optimum


@pytest.mark.parametrize("seed", range(5))
def test_jsma_pair_matches_exhaustive_search(seed):
    a, b = torch.randn(2, 1, 60, generator=torch.Generator().manual_seed(seed))
    is_eligible = torch.arange(60)[None] % 7 > 0

    def compute_saliency(pair):
        return float(a[0, pair].sum().relu() * b[0, pair].sum().relu())

    pairs = map(list, itertools.combinations(is_eligible[0].nonzero()[:, 0].tolist(), 2))
    pair, _ = select_best_pair(a, b, is_eligible)
    assert sorted(pair[0].tolist()) == max(pairs, key=compute_saliency)


@pytest.mark.parametrize("name", COMPARED_BASELINES)
@pytest.mark.slow
def test_baseline_result_is_valid_and_no_closer_than_cw(mnist, digits, targets, name):
    attack_targets = targets[:1] if BASELINES[name].supports_targets and name != "FGSM" else None
    result = baseline(name, mnist, digits[:1], attack_targets)
    assert result.success.all()
    assert torch.equal(result.adversarial, (result.adversarial * 255).round() / 255)
    assert mnist(result.adversarial).argmax() != mnist(digits[:1]).argmax()
    assert attack(mnist, digits[:1], attack_targets, result.norm).distance <= result.distance


@pytest.mark.parametrize(("name", "paper_name"), [("FGSM", "FGS"), ("BIM", "IGS")])
def test_paper_name_runs_the_same_attack(name, paper_name):
    model, x, _ = build_linear_case()
    assert torch.equal(baseline(name, model, x).delta, baseline(paper_name, model, x).delta)


@pytest.mark.parametrize(("name", "max_ratio"), [("PGD", 1.001), ("PGD-L2", 1.03)])
def test_targeted_pgd_reaches_kappa_near_the_optimum(name, max_ratio):
    model, x, weights = build_linear_case(channel_count=3)
    result = baseline(name, model, x, targets=1, kappa=9)
    optimum = compute_optimum(weights, result.norm, INITIAL_MARGIN + 9)
    assert optimum * 0.9999 <= float(result.distance) <= optimum * max_ratio


@pytest.mark.parametrize("name", ["PGD", "PGD-L2"])
def test_pgd_random_start_escapes_a_zero_gradient_and_depends_only_on_the_seed(name):
    class Sphere(torch.nn.Module):
        """Class 1 beyond an L2 distance of 1 from mid-grey, where the gradient is zero."""

        def forward(self, images):
            squared_distance = (images - 128 / 255).flatten(1).square().sum(1, keepdim=True)
            return torch.cat([torch.ones_like(squared_distance), squared_distance], 1)

    model, x = Sphere(), torch.full((1, 1, 8, 8), 128 / 255)
    assert not baseline("BIM", model, x).success
    result = baseline(name, model, x)
    assert float(result.distance) == pytest.approx(1 / 8 if name == "PGD" else 1, rel=0.05)
    assert torch.equal(baseline(name, model, x.repeat(2, 1, 1, 1))[1].delta, result.delta)
    assert not torch.equal(baseline(name, model, x, seed=1).delta, result.delta)


def test_jsma_rejects_large_inputs():
    model = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    with pytest.raises(ValueError, match="pairs"):
        baseline("JSMA-Z", model, torch.rand(1, 3, 224, 224))
