"""The Defences page's three steps and its accuracy curves, checked against the defended model."""

import math
import re
from dataclasses import replace
from functools import wraps

import numpy as np
import pytest
import torch

from cw_core import attack, defend, load_samples, robustness, size_policy
from cw_core.attacks.fast.tuning import DEFAULT_STOPPING, EVALUATION_STOPPING
from cw_core.data.samples import Samples
from cw_core.evaluation.accuracy import concatenate_robustness, create_robustness
from cw_core.models.registry import find_cards
from cw_core.report.views.defences.accuracy import AccuracyReport, AttackScenario
from pages.shell import layout


@pytest.fixture(autouse=True)
def curve_batches(monkeypatch, _limit_accuracy_curve_images):
    """The batches on which the page computes its curves. Empty, unless a test adds some."""
    batches, iter_batches = [], Samples.iter_labelled_batches

    def iter_test_batches(samples, sample_count, batch_size):
        is_clean_accuracy = sample_count == batch_size  # `measure_accuracy` reads one batch
        return iter_batches(samples, sample_count, batch_size) if is_clean_accuracy else batches

    monkeypatch.setattr(Samples, "iter_labelled_batches", iter_test_batches)
    return batches


def get_image(page, image_index):
    return torch.tensor(page.get_pixels("defence", image_index))[None] / 255


@pytest.mark.parametrize(("kappa", "expected_text"), [(0, "stops working"), (20, "still works")])
def test_replayed_attack_is_classified_after_preprocessing(open_page, mnist, kappa, expected_text):
    page = open_page("defences", f"image=0&target=2&kappa={kappa}")
    adversarial, preprocessed = get_image(page, 0), get_image(page, 1)
    assert torch.allclose(preprocessed, (adversarial * 7).round() / 7, atol=0.003)
    prediction = int(mnist(preprocessed).argmax())
    assert f"{expected_text}: the network predicts “{prediction}”" in page.get_text()
    assert (prediction == 2) == (expected_text == "still works")


@pytest.mark.parametrize(
    ("defence", "expected_text"),
    [("bits:3", "is exactly 0"), ("noise:0.2", "is random"), ("blur:1", "succeeds at L2")],
)
def test_naive_attack_shows_its_gradient(open_page, defence, expected_text):
    page = open_page("defences", f"image=0&target=2&view=naive&defence={defence}")
    assert expected_text in page.get_text()
    assert get_image(page, 1).any() == (defence != "bits:3")
    assert page.initial_frames["defence"]["is_failure"] == ("gradient, fails" in page.get_text())
    page.assert_renders_without_errors()


def test_adaptive_attack_succeeds_on_the_defended_model(open_page, mnist, digits):
    page = open_page("defences", "image=0&target=2&view=adapt&defence=jpeg")
    adversarial = get_image(page, 0)
    assert defend(mnist, "jpeg:50")(adversarial).argmax() == 2
    ratio = (adversarial - digits[:1]).norm() / attack(mnist, digits[:1], 2).distance
    assert page.parse_number_after("That is") == pytest.approx(float(ratio), abs=0.01)
    assert "BPDA" in page.get_text("notice")


def test_stochastic_defence_is_evaluated_on_many_samples(open_page):
    text = open_page("defences", "image=0&target=2&kappa=20&defence=noise:0.05").get_text()
    assert re.search(r"works in (\d+) of \1 forward passes", text)


@pytest.mark.parametrize(
    ("query", "unexpected_text"),
    [
        ("target=7&kappa=25", "With no defence, x′ turns"),
        ("target=none&defence=blur:10&view=adapt", "times the distance"),
    ],
)
def test_attacks_with_different_goals_are_not_compared(open_page, query, unexpected_text):
    page = open_page("defences", f"image=0&{query}")
    page.assert_renders_without_errors()
    assert unexpected_text not in page.get_text()


@pytest.mark.parametrize(
    ("defence", "expected_verdict"),
    [("3", "the adaptive attack breaks"), ("1", "the defence raises")],
)
def test_defence_is_broken_only_at_a_small_distance(open_page, defence, expected_verdict):
    page = open_page("defences", f"image=0&target=3&norm=linf&view=adapt&defence=bits:{defence}")
    assert page.get_text().startswith(f"On this image, {expected_verdict}")


def test_attack_does_not_correct_an_image_that_the_defence_misclassifies(open_page):
    page = open_page("defences", "image=0&target=none&defence=blur:10&view=adapt")
    assert "already misclassifies this “7”" in page.get_text() and not get_image(page, 2).any()


def test_own_defence_replaces_the_default(open_page, monkeypatch, mnist, digits):
    loaded_model = layout.load_shared_model(find_cards()[0]["mnist"])
    defended = replace(loaded_model, model=defend(mnist, lambda images: images / 2))
    monkeypatch.setattr(layout, "load_shared_model", lambda _card: defended)
    page = open_page("defences", "image=0&target=2")
    assert torch.allclose(get_image(page, 0), attack(mnist, digits[:1], 2).adversarial)
    assert torch.allclose(get_image(page, 2), digits[:1] / 2, atol=0.003)
    page.set_widget("segmented_control", "defence/kind", "bits")
    assert get_image(page, 2).max() == 1  # the named defence replaces it


def test_only_the_operators_import_paths_are_offered(open_page, monkeypatch, digits):
    monkeypatch.setenv("CW_DEFENCES", '["torch.sqrt", "jpeg:75"]')
    page = open_page("defences", "image=0&target=2&defence=torch.square")
    assert "Ignored defence=torch.square" in page.get_text("error")
    assert torch.allclose(get_image(page, 2), digits[:1].sqrt(), atol=0.003)
    page.set_widget("segmented_control", "defence/kind", "jpeg:75")
    assert page.app.select_slider[0].value == "jpeg:75"


def test_both_controls_write_the_defence_parameter(open_page):
    page = open_page("defences", "defence=bits:99")
    assert "Ignored defence=bits:99" in page.get_text("error")
    page.set_widget("segmented_control", "defence/kind", "median")
    page.set_widget("select_slider", "defence/strength", "median:5")
    assert page.app.query_params["defence"] in ("median:5", ["median:5"])
    page.assert_renders_without_errors()


@pytest.fixture
def robustness_calls(monkeypatch):
    """The model, `adaptive` and result of each call of `robustness`, whose runs are shortened."""
    calls = []

    @wraps(robustness)
    def record_call(model, *args, adaptive, **kwargs):
        result = robustness(model, *args, adaptive=adaptive, **kwargs)
        calls.append((model, adaptive, result))
        return result

    monkeypatch.setattr("pages.shell.accuracy_curves.robustness", record_call)
    monkeypatch.setitem(EVALUATION_STOPPING, "l2", DEFAULT_STOPPING)
    monkeypatch.setattr(size_policy, "AUDIT_QUERY_COUNT", size_policy.BySize(20, 20, 20))
    return calls


@pytest.mark.slow
def test_accuracy_curves_and_table_match_robustness(
    open_page, curve_batches, robustness_calls, load_cached_model, mnist
):
    all_images, all_labels = load_samples("mnist")
    images, labels = all_images[:4], all_labels[:4].clone()
    labels[3] += 1  # every model misclassifies this image, so the clean accuracy is 75%
    curve_batches += [(images[:3], labels[:3]), (images[3:], labels[3:])]
    page = open_page("defences", "image=0&target=2&norm=l2&defence=bits:3&reference=robust")
    page.assert_renders_without_errors()
    epsilon, defended = 3, defend(mnist, "bits:3")
    scenarios = {
        "mnist, no defence": (mnist, True),
        "with bits:3, naive attack": (defended, False),
        "with bits:3, adaptive attack": (defended, True),
        "mnist-robust, no defence": (load_cached_model("mnist-robust"), True),
    }
    traces = {trace["name"]: trace for trace in page.charts[0]["data"] if trace["showlegend"]}
    assert list(traces) == list(page.table) == list(scenarios)

    for name, (model, adaptive) in scenarios.items():
        epsilons, accuracies = np.array(traces[name]["x"]), page.get_curve(traces[name])
        assert epsilons[0] == 0 and (np.diff(epsilons) > 0).all()
        assert accuracies[0] == (model(images).argmax(1) == labels).float().mean() == 0.75
        assert (np.diff(accuracies) <= 0).all()

        results = [
            result
            for called_model, called_adaptive, result in robustness_calls
            if called_adaptive == adaptive and called_model(images).allclose(model(images))
        ]
        assert [(result.norm, len(result.distance)) for result in results] == [("l2", 3), ("l2", 1)]
        distances = torch.cat([result.distance for result in results]).numpy()
        assert accuracies.tolist() == (distances > epsilons[:, None]).mean(1).tolist()
        clean_text, accuracy_text, median_text = page.table[name]
        assert clean_text == "75%"
        assert accuracy_text.startswith(f"{(distances > epsilon).mean():.0%} ")
        if (median := np.sort(distances)[1]) < math.inf:
            assert float(median_text) == pytest.approx(median, abs=0.01)
        else:
            assert median_text == "no attack found"

    # Quantisation masks the gradient, so only the adaptive attack succeeds.
    assert page.get_curve(traces["with bits:3, naive attack"])[-1] == 0.75
    assert page.get_curve(traces["with bits:3, adaptive attack"])[-1] == 0
    assert "on 4 images, robust accuracy is 75% against the naive attack" in page.get_text()


def make_robustness(distance, is_broken=False):
    """Return a result for two batches of 10 images, all at `distance`."""
    distances, failed_checks = torch.full((10, 1), float(distance)), ["unbounded" * is_broken] * 10
    batch_result = create_robustness(distances, torch.empty(0), failed_checks, "linf", False)
    return concatenate_robustness([batch_result, batch_result])


@pytest.mark.parametrize(
    ("adaptive_result", "expected_verdict"),
    [
        (make_robustness(0.1), "The defence gains nothing"),
        (
            make_robustness(0.4),
            "The defence helps",
        ),
        (make_robustness("inf", is_broken=True), "A self-check failed"),
    ],
)
def test_report_credits_a_defence_only_against_the_adaptive_attack(
    adaptive_result, expected_verdict
):
    results = {
        AttackScenario("net"): make_robustness(0.1),
        AttackScenario("net", "bits:1", adaptive=False): make_robustness("inf"),
        AttackScenario("net", "bits:1"): adaptive_result,
    }
    report = AccuracyReport(results, 0.3)
    has_named_check = any("-attack check" in text for text in report.describe_failed_checks())
    assert has_named_check == ("self-check" in expected_verdict)
    assert report.describe().startswith(expected_verdict)
    csv_accuracies = [row["accuracy"] for row in report.build_csv_rows() if row["eps"] == 0.3]
    traces = [trace for trace in report.build_figure()["data"] if trace["showlegend"]]
    plotted_accuracies = [trace["y"][trace["x"].index(0.3 * 255)] for trace in traces]
    assert csv_accuracies == plotted_accuracies == [0, 1, float("helps" in expected_verdict)]
