"""The Transfer page, checked against the source and victim models."""

import re

import pytest
import torch

from cw_core.experiments import (
    scales,
    transfer,
)
from cw_core.report.formatting import format_list


def test_transfer_counts_only_attacks_that_reach_kappa(open_report, load_cached_model):
    page, report = open_report("transfer", "model=mnist-robust&target=3&images=10&victim=mnist")
    victim, curve = load_cached_model("mnist"), page.charts[0]["data"][0]
    plotted_rates = dict(zip(curve["x"], curve["y"], strict=True))
    assert not report.trials[-1].success.all()
    for trial in report.trials:
        result = trial.results[0]
        is_transferred = (victim(result.adversarial).argmax(1) == result.targets)[result.success]
        expected_rate = None
        if 2 * len(is_transferred) >= len(trial):
            expected_rate = pytest.approx(float(is_transferred.float().mean()))
        assert plotted_rates.get(trial.setting) == expected_rate
        l2_norms = report.eligible_results[trial.setting].l2_norm
        assert torch.allclose(l2_norms, result.distance[result.success, None], rtol=0.03)


def test_transfer_of_one_image_shows_both_predictions(open_report, load_cached_model, mnist):
    page, report = open_report("transfer", "image=3&target=5&victim=mnist-half-b")
    images = torch.cat([report.results[0].original, *(r.adversarial for r in report.results)])
    source_classes, victim_classes = (
        model(images).argmax(1).tolist() for model in (mnist, load_cached_model("mnist-half-b"))
    )
    assert [trace["type"] for trace in page.charts[0]["data"]] == ["image"] * len(images)
    texts = " ".join(annotation["text"] for annotation in page.charts[0]["layout"]["annotations"])
    for role, expected_classes in (("Source", source_classes), ("Victim", victim_classes)):
        assert list(map(int, re.findall(rf"{role}: .*?“(\d)”", texts))) == expected_classes
    assert page.table["C&W at κ"] == [f"“{index}”" for index in victim_classes[1:]]
    kappas = [
        f"{t.setting:g}" for t, i in zip(report.trials, victim_classes[1:], strict=True) if i == 5
    ]
    assert f"mnist-half-b predicts “5” at κ = {format_list(kappas)}." in page.get_text()


def test_transfer_states_failures_when_no_success_is_eligible(open_report, monkeypatch):
    monkeypatch.setattr(scales, "list_kappa_sweep_values", lambda _: [0, 100])
    monkeypatch.setattr(transfer, "predict_logits", lambda _, x: torch.eye(10)[[3] * len(x)])
    page, _ = open_report("transfer", "image=1&target=3&victim=mnist-half-b")
    assert "predicts the target without any attack" in page.get_text()
    assert "fails to reach κ = 100." in page.get_text()
