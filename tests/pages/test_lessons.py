"""Each lesson's link leads to its answer, and the answer is true of the page that it opens."""

import re

import numpy as np
import pytest

from cw_core.experiments import comparison, distillation
from cw_core.locations import APP_ROOT
from pages.shell import layout
from pages.shell.course import COURSE
from pages.shell.lessons import LESSONS
from pages.shell.registry import PAGES_BY_NAME


def get_named_curve(page, name_prefix, panel_index=0):
    traces = page.charts[0]["data"]
    matches = [trace for trace in traces if trace.get("name", "").startswith(name_prefix)]
    return page.get_curve(matches[panel_index])


def get_metric(page, label, viewer_name="attack"):
    return dict(page.initial_frames[viewer_name]["metrics"])[label]


def get_table_distance(page, row_label):
    return float(page.table[row_label][1].replace("–", "inf"))


def compute_median_pixel_change(page):
    """Return the median of the nonzero values of |δ|, in units of 1/255."""
    magnitudes = np.abs(page.get_pixels("attack", 2))
    return np.median(magnitudes[magnitudes > 0])


def compute_background_gradient_fraction(page):
    image, gradient = (page.get_pixels("manual-attack", index) for index in (0, 1))
    return np.abs(gradient)[image == 0].sum() / np.abs(gradient).sum()


def is_transferred_only_at_high_kappa(page):
    attack_rates = get_named_curve(page, "C&W at κ")
    noise_rates = get_named_curve(page, "random noise")
    return attack_rates[0] <= 0.25 and attack_rates[-1] > 0.5 and noise_rates.max() <= 0.25


def is_fgsm_the_weaker_evaluation(page):
    accuracies = {bar["label"]: bar["fraction"] for bar in page.initial_frames["epsilon"]["bars"]}
    return accuracies["FGSM"] > accuracies["C&W"]


def is_f2_gradient_weak_only_near_x(page):
    ratios = get_named_curve(page, "f6", 1) / get_named_curve(page, "f2", 1)
    return ratios[0] > 1000 and ratios[-1] < 10


# For each page, one predicate per lesson, which holds if the lesson's answer is true.
ANSWER_CHECKS = {
    "attack": [
        lambda page: float(get_metric(page, "L0")) < 20 and compute_median_pixel_change(page) > 127,
        lambda page: (
            "“cat” into “truck”" in page.get_text()
            and float(get_metric(page, "L2")) * 255 / 3072**0.5 < 3
        ),
        lambda page: (
            "failed" in page.get_text() and "distance outweighs f" in page.get_text("notice")
        ),
    ],
    "your_turn": [
        lambda page: int(get_metric(page, "C&W’s distance:", "manual-attack").split()[0]) < 20,
        lambda page: compute_background_gradient_fraction(page) > 1 / 3,
    ],
    "logit_path": [
        lambda page: (
            page.parse_number_after("r =") > 0.9 and get_named_curve(page, "truck", 1)[75] < 0.05
        ),
        lambda page: page.parse_number_after("at α =") < 0.8,
    ],
    "every_target": [
        lambda page: page.table["worst"][0] == "1 of 1",
        lambda page: (
            page.table["worst"][0] == "4 of 4"
            and get_table_distance(page, "worst") > 1.5 * get_table_distance(page, "best")
        ),
    ],
    "inside_network": [
        lambda page: (
            page.get_curve(1)[-1] > 10 * page.get_curve(2)[-1]
            and "leaves the prediction" in page.get_text("note")
        ),
        lambda page: (
            page.get_curve(1)[-1] > page.get_curve(3)[-1]
            and page.get_curve(1)[0] < page.get_curve(3)[0]
        ),
    ],
    "adversarial_training": [
        lambda page: 1.7 < page.parse_number_after("needs a perturbation") < 2.3,
        lambda page: "of about the same size" in page.get_text(),
        lambda page: page.parse_number_after("falls from") - page.parse_number_after("% to") > 5,
    ],
    "c_and_kappa": [
        lambda page: (
            get_named_curve(page, "descent")[0] == 0
            and page.parse_number_after("100 gives L2 =")
            > page.parse_number_after("distance, L2 =")
        ),
        lambda page: (
            page.initial_frames["balance"]["images"][0]["perturbation"][1] < 0.1
            and not page.viewers["balance"]["frames"][-1]["images"][0]["is_failure"]
        ),
        lambda page: (np.diff(get_named_curve(page, "")) > 0).all(),
    ],
    "l0_elimination": [
        lambda page: page.parse_number_after("then reaches") < page.parse_number_after("down to"),
        lambda page: (
            int(re.search(r"Changing (\d+) pixel.*“cat” into “dog”", page.get_text())[1]) <= 5
        ),
    ],
    "design_choices": [
        is_f2_gradient_weak_only_near_x,
        lambda page: all(
            np.isnan(get_named_curve(page, name, 1)[0]) for name in ("f2", "f3", "f4")
        ),
    ],
    "compare_attacks": [
        lambda page: all(
            get_table_distance(page, "C&W") < get_table_distance(page, name)
            for name in ("JSMA-Z", "JSMA-F")
        ),
        lambda page: (
            page.table["FGSM"][0] != page.table["BIM"][0] == page.table["C&W"][0] == "4 of 4"
        ),
        is_fgsm_the_weaker_evaluation,
    ],
    "distillation": [
        lambda page: (
            "9 of its probabilities round to 0" in page.get_text()
            and "exactly 0 through softmax" in page.get_text()
        ),
        lambda page: (
            "none of its" in page.get_text()
            and page.parse_number_after("mnist-distilled-100 is") > 0
        ),
        lambda page: (
            page.parse_number_after("on mnist-robust") > 2
            and page.parse_number_after("on mnist-distilled-100") < 1.3
        ),
    ],
    "defences": [
        lambda page: (
            "gradient, fails" in page.get_text() and ", 0% against the adaptive" in page.get_text()
        ),
        lambda page: page.parse_number_after("naive attack,") > 50,
    ],
    "transfer": [is_transferred_only_at_high_kappa, is_transferred_only_at_high_kappa],
}
SLOW_PAGES = ("every_target", "compare_attacks", "defences")


@pytest.mark.parametrize(
    ("page_name", "lesson_index"),
    [
        pytest.param(page_name, index, marks=[pytest.mark.slow] if page_name in SLOW_PAGES else [])
        for page_name in LESSONS
        for index in range(len(LESSONS[page_name]))
    ],
)
def test_lesson_answer_is_true(
    open_page, reduced_experiments, monkeypatch, page_name, lesson_index
):
    monkeypatch.setattr(distillation, "NORMS", ["linf"])  # the only norm that its lessons mention
    lesson = LESSONS[page_name][lesson_index]
    mentioned_baselines = {
        name: spec
        for name, spec in comparison.COMPARED_BASELINES.items()
        if name.partition("-")[0] in lesson.question + lesson.answer
    }
    monkeypatch.setattr(comparison, "COMPARED_BASELINES", mentioned_baselines)
    page = open_page(page_name, lesson.query)
    assert not page.get_text("error")
    assert lesson.answer in page.get_text("notice")
    assert ANSWER_CHECKS[page_name][lesson_index](page), page.get_text()


@pytest.mark.parametrize("page_name", PAGES_BY_NAME)
def test_each_question_links_to_its_own_hidden_answer(open_page, monkeypatch, page_name):
    run_page = layout.run_page

    def run_page_without_body(name, _render, *args, **kwargs):
        run_page(name, lambda settings: None, *args, **kwargs)

    monkeypatch.setattr(layout, "run_page", run_page_without_body)
    page = open_page(page_name, "model=mnist")
    links_by_question = {
        column.markdown[0].value: link.proto
        for column in page.app.main.columns
        for link in column.get("page_link")
        if link.proto.label == "Find out"
    }
    answers_by_question = {lesson.question: lesson.answer for lesson in LESSONS[page_name]}
    assert len(links_by_question) in (2, 3)
    assert not page.get_text("notice")
    for question, link in links_by_question.items():
        linked_page = open_page(link.page or "attack", link.query_string)
        assert not linked_page.get_text("error")
        assert linked_page.get_text("notice") == f"{question} {answers_by_question[question]}"


def test_course_menus_list_the_documented_links(open_page):
    lesson_text, lab_text = (
        (APP_ROOT / "docs" / name).read_text(encoding="utf-8") for name in ("lesson.md", "lab.md")
    )
    lectures_text = lesson_text.split("## Further reading")[0]
    link_pattern = r"\[([^]]*)\]\(http://localhost:8501/(\w*)\??([^)]*)\)"
    documented_steps = [
        (label, page_name or "attack", query)
        for label, page_name, query in re.findall(link_pattern, lectures_text + lab_text)
    ]
    assert documented_steps == [step for steps in COURSE.values() for step in steps]
    page = open_page("attack", "model=mnist&image=0&target=7")
    labels = [link.proto.label.partition(" · ")[2] for link in page.app.get("page_link")]
    assert list(filter(None, labels)) == [label for label, *_ in documented_steps]


def test_documented_answers_match_their_linked_pages(open_page):
    text = (APP_ROOT / "docs" / "answers.md").read_text(encoding="utf-8")
    kappa_page, loss_page, distilled_page = (
        open_page(page_name or "attack", query)
        for page_name, query in re.findall(r"\(http://localhost:8501/(\w*)\?([^)]*)\)", text)
    )
    assert kappa_page.parse_number_after("“3”, with") >= 99
    loss_at_x, loss_at_boundary, break_even_c = map(float, re.findall(r"≈ ([\d.]*\d)", text))
    objective_term, distance_term = (get_named_curve(loss_page, name) for name in ("c·f", "‖δ‖²"))
    assert objective_term[0] == pytest.approx(loss_at_x, rel=0.1)
    assert distance_term[objective_term == 0][0] == pytest.approx(loss_at_boundary, rel=0.1)
    assert break_even_c == pytest.approx(0.01 * loss_at_boundary / loss_at_x)
    local_minimum_c = loss_page.parse_number_after("local minimum is adversarial from c =")
    global_minimum_c = loss_page.parse_number_after("global minimum is adversarial from c =")
    assert local_minimum_c > global_minimum_c > break_even_c
    assert "turns “7” into “3”" in distilled_page.get_text()
