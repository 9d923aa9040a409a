"""Smoke tests of every page, with seeded random settings and edge cases."""

import random
from urllib.parse import urlencode

import pytest

from cw_core import attack
from cw_core.report.formatting import describe_result
from pages.shell.registry import PAGES_BY_NAME

PARAM_VALUES = {
    "model": ["mnist", "mnist-distilled-100", "mnist-robust", "cifar10", "cifar10-distilled-100"],
    "image": ["0", "8", "999", "black", "white"],
    "target": ["none", "runner-up", "least-likely", "7", "3"],
    "norm": ["l2", "l0", "linf"],
    "kappa": ["0", "0", "100"],
    "c": ["auto", "auto", "1e-06", "10000"],
}
# Pairs of a page name and a query string. reports/ covers the views that run many attacks.
VIEWS = [
    *(
        (page_name, "")
        for page_name in ("attack", "logit_path", "your_turn", "l0_elimination", "design_choices")
    ),
    ("logit_path", "plane=attack"),
    ("c_and_kappa", "view=why"),
    ("distillation", "view=softmax"),
    ("distillation", "view=training"),
]


@pytest.mark.parametrize(
    ("page_name", "query", "seed"),
    [(page_name, query, seed) for page_name, query in VIEWS for seed in range(1 if query else 2)],
)
@pytest.mark.slow
def test_random_settings(open_page, page_name, query, seed):
    generator = random.Random(f"{page_name} {query} {seed}")
    params = {name: generator.choice(values) for name, values in PARAM_VALUES.items()}
    print(params)
    open_page(page_name, f"{urlencode(params)}&{query}").assert_renders_without_errors()


@pytest.mark.parametrize(("page_name", "query"), VIEWS)
def test_target_equal_to_the_prediction(open_page, page_name, query):
    open_page(page_name, f"image=0&target=7&{query}").assert_renders_without_errors()


@pytest.mark.parametrize("page_name", PAGES_BY_NAME)
@pytest.mark.slow
def test_imagenet_model(open_page, page_name):
    page = open_page(page_name, "model=imagenet-resnet18&norm=linf&target=runner-up&c=auto")
    if "not on this machine" in page.get_text("notice"):
        page.click_button("Download them")
    if "internet connection" in page.get_text("error"):
        pytest.skip("the weights cannot be downloaded")
    page.assert_renders_without_errors()


def test_variant_table_runs_after_confirmation(open_page, short_lecture_config):
    page = open_page("design_choices", "view=table&target=none")
    assert not page.charts
    page.click_button("Run")
    assert page.charts and "paper: √4.35 = 2.09" in page.table["f1"][0]
    page.assert_renders_without_errors()


@pytest.mark.slow
def test_result_updates_with_each_setting(open_page, mnist, digits):
    page = open_page("attack", "image=0")
    attack_kwargs = {"targets": 2, "norm": "l2", "kappa": 0, "c": None, "solver": "fast"}
    for widget_type, name, text, updated_kwargs in [
        ("selectbox", "target", "5", {"targets": 5}),
        (None, "kappa", "5", {"kappa": 5}),
        (None, "c", "10", {"c": 10}),
        ("segmented_control", "norm", "linf", {"norm": "linf"}),
    ]:
        if widget_type:
            page.set_widget(widget_type, name, text)
        else:
            page.update_query_params(**{name: text})
        attack_kwargs |= updated_kwargs
        expected = describe_result(attack(mnist, digits[:1], **attack_kwargs), "0123456789")
        assert expected in page.get_text()
        page.assert_renders_without_errors()


def test_model_change_discards_incompatible_params(open_page):
    page = open_page("attack", "model=mnist-distilled-100&image=900&target=9&kappa=2000")
    page.set_widget("selectbox", "model", "mnist")
    assert not page.get_text("error") and "kappa" not in page.app.query_params
    assert page.app.number_input(key="attack/image/index").value == 900
    page.set_widget("selectbox", "model", "cifar10")
    assert page.app.number_input(key="attack/image/index").value == 0
    page.assert_renders_without_errors()
