"""The frame around every page, and the Attack page's comparison and inspection tools."""

import re

import pytest
from playwright.sync_api import expect

from benchmarks.serving import wait_until_idle
from pages.shell.glossary import DEFINITIONS
from tests.browser.test_viewer import PHONE_OPTIONS, locate_images, start_touch_drag

LINEAR_PATH = "/?model=mine&image=0&target=3"
# Whether any caption's text extends beyond its box, or the summary's into the images.
HAS_OVERFLOWING_TEXT = """viewer => [...viewer.querySelectorAll(".finding, figcaption")]
  .some((element) => element.scrollHeight > element.clientHeight + 2)"""


@pytest.mark.slow
def test_type_and_charts_grow_with_the_window_and_keep_their_hover(open_url):
    page = open_url("/logit_path?model=mine&image=0&target=3")
    tick = page.locator(".st-key-logit-path .xtick text").first
    elements = page.locator("h1"), tick, page.locator("canvas").first
    tick.wait_for()
    wait_until_idle(page)
    small_heights = [element.bounding_box()["height"] for element in elements]
    page.set_viewport_size({"width": 1920, "height": 1080})
    page.wait_for_function(
        "document.querySelector('.main-svg').getBoundingClientRect().width > 950"
    )
    wait_until_idle(page)
    for element, small_height in zip(elements, small_heights, strict=True):
        assert element.bounding_box()["height"] > 1.25 * small_height
    box = page.locator(".st-key-logit-path .nsewdrag").first.bounding_box()
    hovered_fraction = page.evaluate(
        """([clientX, clientY]) => new Promise((resolve) => {
          const chart = document.querySelector(".st-key-logit-path .js-plotly-plot");
          const [start, end] = chart._fullLayout.xaxis.range;
          chart._fullLayout.hoverdistance = -1;
          chart.on("plotly_hover", ({xvals}) => resolve((xvals[0] - start) / (end - start)));
          const event = new MouseEvent("mousemove", {bubbles: true, clientX, clientY});
          chart.querySelector(".nsewdrag").dispatchEvent(event);
        })""",
        [box["x"] + 0.6 * box["width"], box["y"] + box["height"] / 2],
    )
    assert hovered_fraction == pytest.approx(0.6, abs=0.02)


@pytest.mark.slow
def test_term_is_defined_on_hover_and_keyboard_focus_and_kappa_keeps_its_position(open_url):
    page = open_url(LINEAR_PATH)
    tooltip, slider = page.get_by_role("tooltip"), page.get_by_role("slider", name="κ")
    wait_until_idle(page)
    page.locator(".finding .term").first.hover()
    expect(tooltip).to_have_text(DEFINITIONS["δ|[Pp]erturbations?"])
    page.keyboard.press("Escape")
    expect(tooltip).to_be_hidden()
    slider.press("Shift+Tab")
    expect(tooltip).to_have_text(DEFINITIONS["[Mm]argins?"])
    attack_box = slider.bounding_box()
    for heading in ("by hand", "from x to x′"):
        page.get_by_role("link", name="Next page").click()
        expect(page.locator("h1")).to_contain_text(heading)
        wait_until_idle(page)
    expect(page.locator(".st-key-viewer-container-logit_path-settings .slider")).to_have_count(2)
    assert slider.bounding_box() == pytest.approx(attack_box, abs=8)


def test_phone_defines_a_tapped_term_and_fits_the_text_of_a_drag(open_url):
    page = open_url(LINEAR_PATH, **PHONE_OPTIONS)
    wait_until_idle(page)
    page.locator(".finding .term").first.tap()
    expect(page.get_by_role("tooltip")).to_be_in_viewport(ratio=1)
    release_pointer = start_touch_drag(page, page.get_by_role("slider", name="κ"), 0, 0.1)
    page.expect_summary.to_contain_text("release for the full attack")
    assert not page.locator(".viewer.inspectable").evaluate(HAS_OVERFLOWING_TEXT)
    release_pointer()


@pytest.mark.slow
def test_pinned_attack_shares_the_first_screen_and_the_colour_scale(open_url):
    page = open_url(LINEAR_PATH)
    current_scale, pinned_scale = (
        page.locator(f".st-key-viewer-container-{name} .colour-scale")
        for name in ("attack", "pinned")
    )
    l2_limit = re.search(r"\d+/255", current_scale.inner_text())[0]
    page.get_by_role("button", name="Pin to compare").click()
    page.expect_summary.to_contain_text("is pinned")
    page.get_by_role("radio", name="L∞").click()
    page.expect_summary.to_contain_text("the norm is L∞ instead of L2")
    for scale in (current_scale, pinned_scale):
        expect(scale).to_be_in_viewport(ratio=0.99)
        expect(scale).to_contain_text(f"+{l2_limit}")
    page.get_by_role("slider", name="Gain of").press("Home")
    expect(pinned_scale).to_contain_text("+255/255")
    page.get_by_role("button", name="Auto").click()
    expect(pinned_scale).to_contain_text(f"+{l2_limit}")
    page.get_by_role("button", name="Unpin").click()
    linf_distance = re.search(r"\d+/255", page.locator(".metrics").first.inner_text())[0]
    assert linf_distance != l2_limit
    expect(current_scale).to_contain_text(f"+{linf_distance}")


@pytest.mark.slow
def test_magnifier_gives_three_channels_of_delta_and_blink_keeps_its_label(open_url):
    page = open_url("/?model=cifar10&image=0&target=9&norm=linf")
    wait_until_idle(page)
    images = locate_images(page)
    images.first.hover()
    x, adversarial, delta = (
        [int(value) for value in text.replace("−", "-").partition(": ")[2].split()]
        for text in images.locator("output").all_inner_texts()
    )
    assert len(delta) == 3 and any(delta)
    assert [value + change for value, change in zip(x, delta, strict=True)] == adversarial
    page.get_by_role("button", name="Blink").click()
    images.nth(1).hover()
    expect(images.nth(1).locator("output")).to_contain_text("row")
    expect(images.nth(1).locator(".tag")).to_have_text(re.compile("^(Original|Adversarial)"))
