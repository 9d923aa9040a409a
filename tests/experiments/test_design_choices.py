"""The paper's findings on its objective, optimiser and L∞ penalty."""

import pytest

from cw_core import attack
from cw_core.experiments.design_choices import (
    build_lecture_config,
    build_linf_penalty_grid,
    build_optimiser_grid,
    build_variant_grid,
)
from cw_core.experiments.trials import run_trials


@pytest.mark.slow
def test_f6_beats_f2(mnist, digits, targets):
    """In Table III, f6 always succeeds with a near-minimal distance, and f2 often fails."""
    images, targets = digits[:6], targets[:6]
    grid = build_variant_grid(mnist, build_lecture_config(images))
    f6, f2 = (grid[objective, "tanh"](images, targets) for objective in ("f6", "f2"))
    reference_result = attack(mnist, images, targets)  # the fast solver does not use `OBJECTIVES`

    assert f6.success.all()
    assert f6.distance.mean() < 1.2 * reference_result.distance.mean()
    # f2 must succeed on some image, or the comparison of distances would be vacuous.
    assert 0 < f2.success.sum() < len(images)
    assert (f6.distance < f2.distance)[f2.success].all()


@pytest.mark.slow
def test_optimisers_reach_similar_distances(mnist, digits, targets):
    grid = build_optimiser_grid(mnist, build_lecture_config(digits))
    single_start_grid = {setting: grid[setting] for setting in grid if setting.starts == 1}
    trials = run_trials(single_start_grid, digits[:1], targets[:1])
    distances = [trial.mean_distance for trial in trials]
    assert max(distances) < 1.2 * min(distances)


def test_tau_penalty_beats_naive_linf_penalty(mnist, digits):
    naive_trial, tau_trial = run_trials(build_linf_penalty_grid(mnist, 0.3), digits[:1], 3)
    assert tau_trial.mean_distance < 0.9 * naive_trial.mean_distance
