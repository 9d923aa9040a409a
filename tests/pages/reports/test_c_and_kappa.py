"""The sweeps of κ and c, and the loss along δ."""

from urllib.parse import urlencode

import pytest
import torch

from cw_core import attack
from cw_core.experiments import (
    scales,
)
from pages import controls
from tests.pages.reports.conftest import run_short_attack


@pytest.mark.slow
def test_sweep_reports_and_marks_each_failure(open_report, monkeypatch):
    monkeypatch.setattr(scales, "list_kappa_sweep_values", lambda _: [0, *range(28, 45, 2), 100])
    page, report = open_report("c_and_kappa", "model=mnist-half-a&target=3&images=10")
    curve, *failure_traces = page.charts[0]["data"]
    assert any(0 < trial.success.sum() < 4 for trial in report.trials)
    failed_kappas = [trial.setting for trial in report.trials if not trial.success.any()]
    assert [x for trace in failure_traces for x in trace["x"]] == failed_kappas
    for trial, y, label in zip(report.trials, curve["y"], curve["text"], strict=True):
        distances = trial.distance[trial.success]
        assert y == (pytest.approx(float(distances.mean())) if len(distances) else None)
        assert label == (f"{len(distances)} of 4" if 0 < len(distances) < 4 else "")
        assert not label or f"{label} at κ = {trial.setting:g}" in page.get_text()
    assert "each to “3”" in page.get_text()
    assert "not show that a network is robust" in page.app.main.caption[-1].value


@pytest.mark.parametrize("settings", [{"norm": "l0"}, {"c": 0.5}])
def test_sweep_point_equals_single_attack(open_report, mnist, digits, settings):
    _, report = open_report("c_and_kappa", f"image=0&target=3&{urlencode(settings)}")
    trial = report.trials[1]
    expected = run_short_attack(mnist, digits[:1], 3, kappa=trial.setting, **settings)
    assert trial.first_result.adversarial.equal(expected.adversarial)


@pytest.mark.parametrize(("target", "expects_curve"), [("3", True), ("none", False)])
def test_paper_curve_is_plotted_only_for_targeted_attacks(open_report, target, expects_curve):
    page, _ = open_report("c_and_kappa", f"image=0&target={target}&view=c")
    names = [trace["name"] for chart in page.charts for trace in chart["data"] if "name" in trace]
    assert any("the paper" in name for name in names) == expects_curve


def test_loss_minimum_becomes_adversarial_at_stated_c(open_page, mnist, digits):
    page = open_page("c_and_kappa", "image=0&target=3&kappa=2&view=why")
    frames, delta = page.viewers["balance"]["frames"], attack(mnist, digits[:1], 3, kappa=2).delta
    alphas = [frame["images"][0]["perturbation"][1] for frame in frames]
    assert alphas == sorted(alphas) and alphas[0] == 0
    success_index = [frame["images"][0]["is_failure"] for frame in frames].index(False)
    assert (
        f"local minimum is adversarial from {frames[success_index]['position_label']} on"
        in page.get_text()
    )
    for index in (success_index - 1, success_index):
        frame, image = frames[index], (digits[:1] + alphas[index] * delta).clamp(0, 1)
        logits, c = mnist(image)[0].detach(), float(frame["position_label"].removeprefix("c = "))
        f = (2 + logits[torch.arange(10) != 3].max() - logits[3]).relu()
        *_, minimum = frame["trace_updates"]["balance"].values()
        expected_loss = float((image - digits[:1]).square().sum() + c * f)
        assert minimum["y"] == [pytest.approx(expected_loss, rel=1e-3)]
        assert frame["images"][0]["is_failure"] == bool(f > 0)


def test_confirmed_sweep_stays_after_selecting_a_point(open_report, monkeypatch):
    monkeypatch.setattr(controls.views, "MAX_UNCONFIRMED_SECONDS", 0)
    page, _ = open_report("c_and_kappa", "model=cifar10&image=0&target=3")
    page.update_query_params(kappa="10")
    assert page.charts and not page.run_buttons
    page.update_query_params(image="1")
    assert page.run_buttons
