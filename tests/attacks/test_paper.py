"""The paper's formulas, compared with the closed forms in its Section V-A."""

from math import exp, log

import pytest
import torch
from torch import nn

from cw_core import Paper, attack, load_samples
from cw_core.attacks.paper.objectives import OBJECTIVES
from cw_core.engine.task import prepare_task


def compute_closed_forms(Z, t):
    F = [exp(z) / sum(map(exp, Z)) for z in Z]
    m_F, m_Z = (max(V[:t] + V[t + 1 :]) - V[t] for V in (F, Z))
    return {
        "f1": 1 - log(F[t]),
        "f2": max(m_F, 0),
        "f3": log(1 + exp(m_F)) - log(2),
        "f4": max(0.5 - F[t], 0),
        "f5": max(-log(2 * F[t]), 0),
        "f6": max(m_Z, 0),
        "f7": log(1 + exp(m_Z)) - log(2),
    }


@pytest.mark.parametrize("name", OBJECTIVES)
@pytest.mark.parametrize("Z", [[2.0, -1.0, 0.5], [-3.0, -2.8, -3.1], [0.0, 2.5, 1.0]])
@pytest.mark.parametrize("kappa", [0, 1])
def test_objective_matches_its_closed_form(name, Z, kappa):
    problem = prepare_task(nn.Flatten(), torch.zeros(1, 1, 1, 3), 1, kappa=kappa).problem
    f = OBJECTIVES[name].f(problem, torch.tensor([Z]).to(problem.x))
    Z_minus_kappa = [Z[0], Z[1] - kappa, Z[2]]
    assert float(f) == pytest.approx(compute_closed_forms(Z_minus_kappa, 1)[name], abs=1e-3)


@pytest.mark.parametrize("name", OBJECTIVES)
def test_objective_reaches_the_target_at_minimum_distance(name):
    """The logits are the pixels, so the optimum makes them equal, at 0.2·√2 from x."""
    x = torch.tensor([0.7, 0.3]).view(1, 1, 1, 2)
    settings = Paper(steps=60, learning_rate=0.02, first_c=10, searches=1, objective=name)
    result = attack(nn.Flatten(), x, 1, solver=settings)
    assert float(result.distance) == pytest.approx(0.2 * 2**0.5, rel=0.06)


@pytest.mark.slow
def test_fixed_c_with_early_stopping_matches_a_long_descent(mnist):
    # The distance of a single image varies by ±8%, so compare means.
    images, labels = (tensor[:24] for tensor in load_samples("mnist"))
    targets = (labels + 3) % 10
    short_result = attack(mnist, images, targets, c=3)
    long_result = attack(mnist, images, targets, c=3, solver=Paper(400, 0.05))
    assert short_result.success.all()
    assert short_result.distance[long_result.success].mean() < 1.02 * long_result.distance.nanmean()
    assert sum(trace.steps for trace in short_result.trace) < 200 * len(images)
    assert attack(mnist, images[:1], targets[:1], c=3, steps=250).trace[0].steps == 250
