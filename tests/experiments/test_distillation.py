"""The effect of defensive distillation, and of adversarial training, on the shipped models."""

import pytest

from cw_core import attack
from cw_core.experiments.distillation import build_temperature_grid
from cw_core.experiments.trials import run_trials


def test_high_temperature_stops_jsma_but_not_cw(load_cached_model, digits, targets):
    students = {
        temperature: load_cached_model(f"mnist-distilled-{temperature}") for temperature in (1, 100)
    }
    grid = build_temperature_grid(students)
    trials = {trial.setting: trial for trial in run_trials(grid, digits[:5], targets[:5])}
    assert trials["C&W", 1].success.all() and trials["C&W", 100].success.all()
    expected_distance = pytest.approx(trials["C&W", 1].mean_distance, rel=0.3)
    assert trials["C&W", 100].mean_distance == expected_distance
    assert trials["JSMA-F", 1].success_count >= 4
    assert trials["JSMA-F", 100].success_count == 0


def test_adversarial_training_doubles_linf_distance(load_cached_model, mnist, digits):
    undefended_distance, robust_distance = (
        attack(model, digits[:10], None, "linf").distance.mean()
        for model in (mnist, load_cached_model("mnist-robust"))
    )
    assert robust_distance >= 2 * undefended_distance
