"""What is on screen belongs to the current controls, or is visibly stale."""

import re

import pytest
from playwright.sync_api import expect

from benchmarks.serving import drag_slider, wait_until_idle
from tests.browser.test_viewer import PHONE_OPTIONS

READ_CHART_DATA = """() => JSON.stringify(document.querySelector(".js-plotly-plot").data)"""


def select_option(page, label, option):
    page.get_by_role("combobox", name=label).click()
    page.keyboard.type(option)
    page.get_by_role("option", name=option, exact=True).click()


@pytest.mark.slow
def test_stopped_attack_fades_the_previous_result(open_url):
    page = open_url("/?norm=l0&target=6")
    wait_until_idle(page)
    page.evaluate("history.pushState({}, '', '?norm=l0&target=6&c=0.001&kappa=7')")
    page.evaluate("dispatchEvent(new PopStateEvent('popstate'))")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".frame-view").first).to_have_css("opacity", "0.3")


@pytest.mark.slow
def test_new_drag_interrupts_the_running_attack(open_url):
    page = open_url("/?norm=l0&solver=paper&target=5")
    slider = page.get_by_role("slider", name="κ")
    expect(slider).to_be_in_viewport()  # once the stylesheet applies, which must precede the result
    drag_slider(page, slider, 0, 0.1, 0.3)
    page.expect_summary.to_contain_text("release for the full attack")
    page.mouse.up()
    page.wait_for_url("**kappa=**")
    expect(page.get_by_text("Attacking")).to_be_visible()


@pytest.mark.slow
def test_release_during_a_disconnection_is_stale_and_then_applied(open_url):
    page, routes = open_url("/?image=0&target=3"), []
    is_online = True

    def handle_socket(route):
        routes.append(route)
        if is_online:
            route.connect_to_server()

    page.route_web_socket("**/stream", handle_socket)
    page.reload()
    page.expect_summary.to_contain_text("turns “7” into “3”")
    is_online = False
    routes[-1].close()
    page.wait_for_selector('.stApp:not([data-test-connection-state="CONNECTED"])')
    page.get_by_role("slider", name="κ").press("PageUp")
    expect(page.locator(".frame-view").first).to_have_css("opacity", "0.3")
    is_online = True
    routes[-1].close()
    page.wait_for_url("**kappa=5")
    expect(page.locator(".frame-view").first).to_have_css("opacity", "1")


@pytest.mark.slow
def test_model_change_relabels_the_target_and_keeps_the_gallery_selection(open_url):
    page = open_url("/?model=cifar10&image=0&target=2")
    select_option(page, "Network", "MNIST digits, no defence")
    page.expect_summary.to_contain_text("turns “7” into “2”")
    expect(page.get_by_role("combobox", name="Target class")).to_have_value("2")
    expect(page.get_by_role("radio", name="Image 0", exact=True)).to_be_checked()


@pytest.mark.slow
def test_chart_after_model_changes_equals_that_of_a_fresh_load(open_url):
    page = open_url("/distillation?model=mnist&image=0&target=3&training=5")
    select_option(page, "Network", "MNIST, distilled at T = 20")
    page.expect_summary.to_be_visible()
    expect(page.get_by_role("combobox", name="Student")).to_have_value(re.compile("T = 20$"))
    select_option(page, "Network", "MNIST, adversarially trained")
    page.get_by_text("has no distilled student").wait_for()
    select_option(page, "Network", "CIFAR-10 photos, no defence")
    page.expect_summary.to_contain_text("cifar10-distilled-100")
    wait_until_idle(page)
    chart_data = page.evaluate(READ_CHART_DATA)
    page.reload()
    page.expect_summary.to_contain_text("cifar10-distilled-100")
    wait_until_idle(page)
    assert page.evaluate(READ_CHART_DATA) == chart_data


@pytest.mark.slow
def test_each_click_on_a_lesson_link_scrolls_to_its_answer(open_url):
    page = open_url("/?model=mnist")
    for index, text in ((0, "Fewer than 20"), (2, "The attack fails"), (2, "The attack fails")):
        wait_until_idle(page)
        page.get_by_role("link", name="Find out").nth(index).click()
        expect(page.get_by_text(text)).to_be_in_viewport()


@pytest.mark.slow
def test_scrolling_from_a_slider_leaves_it_unchanged(open_url):
    page = open_url("/?image=0&target=3", **PHONE_OPTIONS)
    wait_until_idle(page)
    slider, session = page.get_by_role("slider", name="c:"), page.context.new_cdp_session(page)
    slider.scroll_into_view_if_needed()
    box = slider.bounding_box()
    for step in range(9):
        point = {"x": box["x"] + 200 + step, "y": box["y"] + 12 - 15 * step}
        event = {"type": "touchMove" if step else "touchStart", "touchPoints": [point]}
        session.send("Input.dispatchTouchEvent", event)
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    page.wait_for_timeout(1000)
    assert slider.input_value() == "0" and "c" not in page.get_query_params()
    slider.tap()
    page.wait_for_url("**c=**")


@pytest.mark.slow
def test_tap_selects_the_tapped_point(open_url):
    page = open_url("/c_and_kappa?model=mine", **PHONE_OPTIONS)
    for point_index in (1, 2):
        wait_until_idle(page)
        point = page.locator(".st-key-kappa-sweep .points .point").nth(point_index)
        kappa = point.evaluate("point => point.__data__.x")
        point.scroll_into_view_if_needed()
        point.tap(force=True)
        page.wait_for_url(f"**kappa={kappa}")


@pytest.mark.slow
def test_double_click_on_a_partial_grid_adds_one_history_entry(open_url):
    page = open_url("/every_target?model=mnist&image=1&kappa=1")
    point = page.locator('[class*="st-key-grid-"] .points .point').nth(5)
    point.wait_for(timeout=120_000)  # each partial result replaces it; `dblclick` retries then
    entry_count = page.evaluate("history.length")
    point.dblclick(force=True, delay=50)
    page.expect_summary.to_contain_text("into “5”")
    wait_until_idle(page)
    assert page.evaluate("history.length") == entry_count + 1
