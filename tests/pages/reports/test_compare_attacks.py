"""The baselines beside C&W: the paper's reference values, and robust accuracy at any ε."""

import math
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import cross_entropy

from cw_core import load_samples
from cw_core.baselines import baseline
from cw_core.experiments.comparison import COMPARED_BASELINES, ComparisonSetting
from cw_core.experiments.trials import Trial
from cw_core.report.views.compare_accuracy import AccuracyComparison
from tests.attacks.test_linear_optimum import build_linear_case


@pytest.mark.parametrize(("target", "has_reference"), [("random", True), ("runner-up", False)])
@pytest.mark.slow
def test_paper_mean_is_quoted_only_for_its_target_modes(open_report, target, has_reference):
    _, report = open_report("compare_attacks", f"image=0&norm=linf&target={target}")
    assert ("the paper’s mean" in report.build_table()[0]) == has_reference
    assert [trial.setting.attack for trial in report.trials] == [
        "C&W",
        "FGSM",
        "BIM",
        "PGD",
        "Square",
    ]


def build_trial(name, levels):
    """Return a trial on five images with these L∞ distances. The first is misclassified."""
    model, x, _ = build_linear_case()
    result = baseline("FGSM", model, x.repeat(5, 1, 1, 1), labels=[1, 0, 0, 0, 0])
    distance = torch.tensor(levels) / 255
    result = replace(result, distance=distance, success=distance.isfinite())
    return Trial(ComparisonSetting(name, False), (result,))


def test_accuracy_is_read_from_distances_and_the_strongest_is_chosen_per_image():
    report = AccuracyComparison(
        [build_trial("PGD", [0, 8, 9, 20, 20]), build_trial("FGSM", [0, 30, 30, 7, math.nan])]
    )
    (row,) = report.build_table([8 / 255])
    assert [row[name] for name in ("images", "clean", "PGD", "FGSM", "strongest")] == [
        *("5", "80%", "60%", "60%", "40%")
    ]
    assert report.describe(20 / 255) == (
        "At ε = 20/255, accuracy on 5 images falls from 80% to 0%. FGSM alone would report 60%."
    )
    assert "stays at 80%" in report.describe(6 / 255)
    assert "FGSM on 1 of 5" in report.describe_failures()


@pytest.mark.usefixtures("reduced_experiments")
def test_epsilon_in_the_url_selects_the_bars_and_a_table_row(open_page, mnist, digits, monkeypatch):
    fast_baselines = {name: COMPARED_BASELINES[name] for name in ("FGSM", "Square")}
    monkeypatch.setattr("cw_core.experiments.comparison.COMPARED_BASELINES", fast_baselines)
    page = open_page("compare_attacks", "view=accuracy&eps=70/255&target=3&kappa=20")
    page.assert_renders_without_errors()
    frame = page.initial_frames["epsilon"]
    bars = {bar["label"]: bar["text"] for bar in frame["bars"]}
    assert list(bars) == ["clean", "C&W", "FGSM", "Square", "strongest"]
    assert page.table["70/255 (0.275)"][:-1] == ["10", *bars.values()]

    # FGSM as published, at this very ε.
    x, labels = digits[:10].clone().requires_grad_(), load_samples("mnist")[1][:10]
    logits = mnist(x).double()
    (gradient,) = torch.autograd.grad(cross_entropy(logits, labels), x)
    predictions = mnist((x + 70 / 255 * gradient.sign()).clamp(0, 1)).argmax(1)
    assert bars["FGSM"] == f"{(predictions == labels).float().mean():.0%}"

    page.update_query_params(eps="8")
    assert "from 0 to 1" in page.get_text("error") and page.initial_frames["epsilon"]["bars"]
