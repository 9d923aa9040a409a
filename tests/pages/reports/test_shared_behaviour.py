"""Properties that hold for the reports of several pages."""

import random
from urllib.parse import urlencode

import pytest

from pages import controls


@pytest.mark.parametrize(
    ("page_name", "query"),
    [("transfer", "victim=mnist-half-b"), ("distillation", "training=10&view=earlier")],
)
def test_model_change_removes_stale_parameter_without_error(
    open_page, monkeypatch, page_name, query
):
    monkeypatch.setattr(controls, "confirm_run", lambda *_: False)
    page = open_page(page_name, query)
    assert not page.get_text("error")
    page.set_widget("selectbox", "model", "cifar10")
    assert not page.get_text("error") and query.split("=")[0] not in page.app.query_params


@pytest.mark.parametrize(
    ("page_name", "view_query"),
    [("transfer", ""), ("compare_attacks", ""), ("distillation", "view=earlier")],
)
def test_target_equal_to_prediction_gives_no_charts(open_report, page_name, view_query):
    page, _ = open_report(page_name, f"image=0&target=7&{view_query}")
    assert "already predicts the target" in page.get_text() and not page.charts


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow
def test_report_is_consistent_for_random_settings(open_report, seed):
    rng = random.Random(seed)
    page_name, view_query = [
        ("compare_attacks", ""),
        ("c_and_kappa", "view=c"),
        ("transfer", ""),
        ("distillation", "view=robust"),
        ("distillation", "view=temperature"),
        ("compare_attacks", ""),
    ][seed]
    model_names = ["mnist", "mnist-distilled-100", "mnist-robust"]
    settings = {
        "model": "cifar10" if seed == 5 else rng.choice(model_names),
        "image": rng.choice(["8", "999", "black", "white"]),
        "target": rng.choice(["none", "runner-up", "least-likely"]),
        "norm": "l2" if view_query == "view=c" else rng.choice(["l0", "linf"]),
        "kappa": rng.choice(["0", "100"]),
    }
    print(settings)
    open_report(page_name, f"{urlencode(settings)}&{view_query}")
