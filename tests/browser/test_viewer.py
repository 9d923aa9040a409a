"""The viewer's sliders, brush, inspection tools and player, by mouse, touch and keyboard."""

import re

import pytest
import torch
from playwright.sync_api import expect

from benchmarks.serving import drag_slider, wait_until_idle
from cw_core import attack
from cw_core.engine.mask_text import decode_mask
from cw_core.report.formatting import describe_result

PHONE_OPTIONS = {"viewport": {"width": 390, "height": 844}, "has_touch": True, "is_mobile": True}
CLASS_NAMES = "0123456789"
SECOND_IMAGE_EQUALS = """dataUrl =>
  document.querySelectorAll(".canvas-container > canvas:first-child")[1].toDataURL() == dataUrl"""
READ_RED_CHANNEL = """canvas =>
  [...canvas.getContext("2d").getImageData(0, 0, 28, 28).data].filter((_, i) => i % 4 == 0)"""
IS_RUNNING_ICON_STILL = """() => {
  const svg = document.querySelector("[data-testid=stStatusWidgetRunningIcon] svg");
  return svg && performance.now() - (svg.firstSeenTime ??= performance.now()) > 1000;
}"""
CHART_CURSOR_EQUALS = """step =>
  document.querySelector(".st-key-descent .js-plotly-plot").data[1].x[0] == step"""


def locate_images(page, viewer_name="attack"):
    return page.locator(f".st-key-viewer-container-{viewer_name} .canvas-container")


def read_data_url(page, image_index, viewer_name="attack"):
    canvas = locate_images(page, viewer_name).nth(image_index).locator("canvas").first
    return canvas.evaluate("canvas => canvas.toDataURL()")


def start_touch_drag(page, control, start, end):
    """Drag as `drag_slider` does, by touch. Return a function that ends the touch."""
    control.scroll_into_view_if_needed()
    box, session = control.bounding_box(), page.context.new_cdp_session(page)
    for step in range(9):
        fraction = start + step / 8 * (end - start)
        x, y = box["x"] + 8 + fraction * (box["width"] - 16), box["y"] + box["height"] / 2
        event = {"type": "touchMove" if step else "touchStart", "touchPoints": [{"x": x, "y": y}]}
        session.send("Input.dispatchTouchEvent", event)
    return lambda: session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


def start_drag(page, control, start, end, pointer_type):
    """Drag between two fractions of `control`'s width. Return a function that releases it."""
    if pointer_type == "touch":
        return start_touch_drag(page, control, start, end)
    drag_slider(page, control, start, end, 0.5)
    return page.mouse.up


@pytest.mark.parametrize(("pointer_type", "theme"), [("mouse", "light"), ("touch", "dark")])
@pytest.mark.slow
def test_kappa_and_mask_preview_during_a_drag_and_apply_on_release(
    open_url, mnist, digits, pointer_type, theme
):
    options = PHONE_OPTIONS if pointer_type == "touch" else {}
    page = open_url("/?image=0&target=3", color_scheme=theme, **options)
    wait_until_idle(page)
    initial_image, slider = read_data_url(page, 1), page.get_by_role("slider", name="κ")
    release_pointer = start_drag(page, slider, 0, 0.2, pointer_type)
    kappa = float(slider.get_attribute("aria-valuetext"))
    page.expect_summary.to_contain_text("release for the full attack")
    # The preview is for the slider's latest position.
    margin_pattern = re.compile(rf"Margin over “\d” ({kappa:g}|{kappa:.1f}|{int(kappa)}\.\d+)$")
    expect(page.locator(".metrics").first).to_contain_text(margin_pattern)
    assert read_data_url(page, 1) != initial_image and "kappa" not in page.get_query_params()
    release_pointer()
    expected = attack(mnist, digits[:1], 3, kappa=kappa)
    page.expect_summary.to_have_text(describe_result(expected, CLASS_NAMES))
    assert 8 < float(page.get_query_params()["kappa"]) == kappa < 12

    page.get_by_role("button", name="Paint").click()
    release_pointer = start_drag(page, locate_images(page).first, 0.1, 0.9, pointer_type)
    page.expect_summary.to_contain_text("release for the full attack")
    release_pointer()
    page.wait_for_url("**region=**")
    mask = decode_mask(page.get_query_params()["region"], (28, 28))
    assert mask[14, 5:23].all() and not mask[:10].any()
    expected = attack(mnist, digits[:1], 3, kappa=kappa, mask=mask)
    page.expect_summary.to_have_text(describe_result(expected, CLASS_NAMES))
    page.get_by_role("button", name="None").click()
    page.expect_summary.not_to_contain_text("region")
    assert page.evaluate("document.querySelector('[data-testid=stMain]').scrollWidth <= innerWidth")


@pytest.mark.slow
def test_series_shows_real_attacks_without_requests_and_only_for_its_settings(open_url, mnist):
    page = open_url("/?image=0&target=3&kappa=50")
    wait_until_idle(page)
    result_text = page.locator(".finding:visible").first.inner_text()
    slider, viewer = page.get_by_role("slider", name="κ"), page.locator(".viewer.inspectable")
    drag_slider(page, slider, 1, 0.9, 0.1)
    expect(viewer).to_have_attribute("data-series", "kappa", timeout=90_000)
    sent_count = len(page.sent_messages)
    for _ in range(3):
        slider.evaluate("input => (input.value -= 50, input.dispatchEvent(new Event('input')))")
        kappa = float(slider.get_attribute("aria-valuetext"))
        page.expect_summary.to_contain_text(f"at κ = {kappa:g} took")
        metrics = viewer.locator(".metrics b").all_inner_texts()
        pixels = locate_images(page).nth(1).locator("canvas").first.evaluate(READ_RED_CHANNEL)
        logits = mnist(torch.tensor(pixels).view(1, 1, 28, 28) / 255)[0].detach()
        margin = float(logits[3] - logits[torch.arange(10) != 3].max())
        assert kappa <= margin == pytest.approx(float(metrics[-1]), abs=0.06)
    assert len(page.sent_messages) == sent_count

    slider.evaluate("input => (input.value = input.max, input.dispatchEvent(new Event('input')))")
    page.mouse.up()  # at the value of the URL, whose result must return
    page.expect_summary.to_have_text(result_text)
    page.get_by_role("radio", name="Image 1", exact=True).click()
    expect(viewer).to_have_attribute("data-series", "")


@pytest.mark.slow
def test_hidden_running_icon_stops_rerendering_during_a_run(open_url):
    page = open_url("/?norm=l0&solver=paper&target=6")
    page.wait_for_selector("[data-testid=stStatusWidgetRunningIcon]", state="attached")
    page.wait_for_function(IS_RUNNING_ICON_STILL)


@pytest.mark.slow
def test_attack_fails_below_the_marked_c_and_succeeds_above_it(open_url):
    page = open_url("/?image=0&target=3")
    mark = page.get_by_text("succeeds from")
    minimum_c = float(mark.inner_text(timeout=60_000).split()[-1])
    slider = page.get_by_role("slider", name="c:")
    drag_slider(page, slider, 0, 0.2, 0.3)
    page.expect_summary.to_contain_text("no success yet")
    expect(locate_images(page).nth(1)).to_contain_text("failed")
    page.mouse.up()
    page.expect_summary.to_contain_text("The attack failed")
    assert float(page.get_query_params()["c"]) < minimum_c
    wait_until_idle(page)
    drag_slider(page, slider, 0.2, 0.55, 0.3)
    page.expect_summary.to_contain_text("turns “7” into “3”")
    page.mouse.up()


def assert_keyboard_controls_slider_magnifier_and_brush(page, digits):
    for _ in range(4):
        page.get_by_role("slider", name="κ").press("ArrowRight")
    page.wait_for_url("**kappa=1")
    wait_until_idle(page)

    canvas = locate_images(page).first.locator("canvas").first
    canvas.focus()
    for _ in range(4):
        page.keyboard.press("ArrowRight")
    badges = [text.split(": ") for text in locate_images(page).locator("output").all_inner_texts()]
    assert {position for position, _ in badges} == {"row 14, column 18"}
    x, adversarial, delta = (int(value.replace("−", "-")) for _, value in badges)
    assert x == round(255 * float(digits[0, 0, 14, 18])) and adversarial == x + delta

    page.get_by_role("button", name="Paint").press("Enter")
    canvas.press("Space")
    page.wait_for_url("**region=**")
    assert decode_mask(page.get_query_params()["region"], (28, 28))[14, 18]


def assert_blink_gain_and_player_send_no_messages(page):
    sent_count = len(page.sent_messages)
    x, adversarial, delta = (read_data_url(page, index) for index in range(3))
    page.get_by_role("button", name="Blink").click()
    for expected in (x, adversarial):
        page.wait_for_function(SECOND_IMAGE_EQUALS, arg=expected)
    page.get_by_role("slider", name="Gain of").press("Home")
    assert read_data_url(page, 2) != delta

    counter = page.locator(".counter:visible")
    expect(counter).to_have_text("the result")
    assert read_data_url(page, 0, "descent") == adversarial
    page.get_by_role("slider", name="Step of").press("Home")
    expect(counter).to_have_text("step 0")
    page.get_by_role("button", name="Step forward").click()
    expect(counter).not_to_have_text("step 0")
    page.keyboard.press("ArrowLeft")
    expect(counter).to_have_text("step 0")
    page.get_by_role("button", name="Play").click()
    expect(counter).to_have_text(re.compile(r"step \d\d"))
    page.get_by_role("button", name="Pause").click()
    page.wait_for_function(CHART_CURSOR_EQUALS, arg=counter.inner_text().split()[1])
    assert len(page.sent_messages) == sent_count


@pytest.mark.slow
def test_inspection_tools_player_and_keyboard(open_url, digits):
    page = open_url("/?image=0&target=3&norm=linf")
    page.wait_for_selector(".st-key-descent .main-svg")
    wait_until_idle(page)
    assert_blink_gain_and_player_send_no_messages(page)
    page.get_by_role("button", name="Blink").click()
    assert_keyboard_controls_slider_magnifier_and_brush(page, digits)
