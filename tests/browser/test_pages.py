"""The layout of the pages, and pointer and keyboard input on those other than Attack."""

import re
from xml.etree import ElementTree

import pytest
from playwright.sync_api import expect

from benchmarks.serving import drag_slider, wait_until_idle
from cw_core.locations import APP_ROOT
from cw_core.report.views.l0_elimination import MAX_SCORE_POINT_COUNT

LESSON_TEXT = (APP_ROOT / "docs" / "lesson.md").read_text(encoding="utf-8")
CHART, VIEWER = ".js-plotly-plot", ".viewer:has(.finding:not(:empty), .player input)"
# By URL substring, what must be visible besides the summary. The first match applies.
REQUIRED_SELECTORS = {
    "plane=": [CHART],
    "view=why": [CHART, VIEWER],
    "view=earlier": [".table"],
    "/adversarial_training": [".st-key-viewer-container-robust .frame-view"],
    "/inside_network": [CHART, VIEWER],
    "view=": [CHART],
    "/transfer": [CHART],
    "/every_target": [CHART],
    "/design_choices": [CHART],
    "/compare_attacks": [CHART],
    "/logit_path": [CHART, VIEWER],
    "/distillation": [CHART, VIEWER],
    "/": [VIEWER],
}
# These pages render incrementally, and have their final layout from the first result on.
INCREMENTAL_URL_PATTERN = r"/transfer|view=(c|kappa|earlier|robust|accuracy)\b"


def assert_in_viewport(page, selectors):
    for selector in (".finding", *selectors):
        element = page.locator(f"[data-testid=stMain] >> {selector} >> visible=true").first
        expect(element, f"{selector} of {page.url}").to_be_in_viewport(ratio=0.99)
    assert not page.locator("p.error").count()


@pytest.mark.parametrize(
    "section",
    [
        "Lecture 1",
        pytest.param("Lecture 2", marks=pytest.mark.slow),
        pytest.param("Further reading", marks=pytest.mark.slow),
        "Exercises",
    ],
)
@pytest.mark.slow
def test_lesson_links_show_their_results_without_scrolling(open_url, app_url, section):
    text = LESSON_TEXT.split(f"## {section}")[1].split("## ")[0]
    first_path, *_ = paths = re.findall(r"\(http://localhost:8501(/(?!defences)[^)]*)", text)
    page = open_url(first_path)  # reused, so that Streamlit's scripts load once
    for path in paths:
        if path != first_path:
            page.goto(app_url + path)
        if "every_target" in path:  # do not wait for the grid below
            page.expect_summary.to_contain_text("the attack reaches all 9 targets")
        elif not re.search(INCREMENTAL_URL_PATTERN, path):
            wait_until_idle(page)
        substring = next(substring for substring in REQUIRED_SELECTORS if substring in path)
        assert_in_viewport(page, REQUIRED_SELECTORS[substring])


@pytest.mark.slow
def test_lesson_breaks_the_defence_in_three_clicks_without_scrolling(open_url):
    page = open_url(re.search(r"/defences[^)]*", LESSON_TEXT)[0])
    expected_texts = {
        "Add the defence": "stops working",
        "Naive attack": "gradient, fails",
        "Adaptive attack": "breaks the defence",
    }
    for step, expected_text in expected_texts.items():
        page.get_by_text(f"· {step}").click()
        page.expect_summary.to_contain_text(expected_text)
        assert_in_viewport(page, [VIEWER])


@pytest.mark.slow
def test_chart_downloads_as_svg(open_url):
    page = open_url("/logit_path?image=0&target=3")
    wait_until_idle(page)
    page.locator(CHART).hover()
    with page.expect_download() as download:
        page.get_by_role("button", name="SVG").click()
    assert download.value.suggested_filename == "logit-path.svg"
    assert "Probabilities" in ElementTree.parse(download.value.path()).getroot().itertext()


@pytest.mark.slow
def test_alpha_slider_updates_the_image_and_chart_without_the_server(open_url):
    page = open_url("/logit_path?image=0&target=3")
    wait_until_idle(page)
    viewer, sent_count = (
        page.locator(".st-key-viewer-container-logit-path"),
        len(page.sent_messages),
    )
    expect(viewer.locator("strong")).to_contain_text("“3”")
    drag_slider(page, page.get_by_role("slider", name="Drag α"), 5 / 6, 0.5, 0.2)
    expect(viewer.locator(".counter")).to_have_text("α = 0.50")
    expect(viewer.locator("strong")).to_contain_text("“7”")
    chart = "document.querySelector('.st-key-logit-path .js-plotly-plot')"
    page.wait_for_function(f"{chart}.data.at(-1).x[0] === 0.5")
    assert len(page.sent_messages) == sent_count


@pytest.mark.slow
def test_softmax_slider_responds_to_keys_and_updates_the_url(open_url):
    page = open_url("/distillation?image=0&target=3", color_scheme="dark")
    page.expect_summary.to_contain_text("exactly 0 through softmax")
    page.get_by_role("slider", name="Divide the logits").press("End")
    page.expect_summary.to_contain_text(re.compile("At T = 200, .* none of its probabilities"))
    expect(page.locator(".st-key-saturation")).not_to_contain_text("exactly 0")
    page.wait_for_url("**softmax=200*")


@pytest.mark.slow
def test_prediction_updates_during_a_brush_stroke(open_url):
    page = open_url("/your_turn?image=0&target=3")
    box = page.locator("canvas.paintable").bounding_box()
    stroke = [(12, 14), (18, 15), (21, 18), (19, 23), (12, 25), (7, 24)]
    for index, (x, y) in enumerate(stroke):
        page.mouse.move(box["x"] + box["width"] * x / 28, box["y"] + box["height"] * y / 28)
        if index == 0:
            page.mouse.down()
    page.expect_summary.to_contain_text("You did it: the network predicts “3”")
    page.mouse.up()
    wait_until_idle(page)
    page.get_by_role("button", name="Start again").click()
    page.expect_summary.to_contain_text("Paint on the image")


@pytest.mark.slow
def test_l0_player_starts_and_ends_on_the_result_on_a_touch_screen(open_url):
    phone = {"viewport": {"width": 390, "height": 844}, "has_touch": True, "color_scheme": "dark"}
    page = open_url("/l0_elimination?image=0&target=3&view=attack", **phone)
    wait_until_idle(page)
    expect_counter = expect(page.locator(".counter:visible"))
    round_points, score_points = (
        page.locator(f".subplot.{axes} .point") for axes in ("xy", "x2y2")
    )
    expect_counter.to_contain_text("result")
    expect(score_points.first).to_be_attached()
    round_count, score_count = round_points.count(), score_points.count()
    page.get_by_role("slider", name="Round").press("Home")
    expect_counter.to_have_text("round 1: 784 pixels")
    expect(score_points).to_have_count(MAX_SCORE_POINT_COUNT)
    expect(round_points).to_have_count(round_count)  # every trace is kept
    page.get_by_role("button", name="Play").tap()
    expect_counter.to_contain_text("result")
    expect(score_points).to_have_count(score_count)
