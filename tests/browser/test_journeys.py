"""End-to-end flows that need a real browser: navigation, history, downloads and uploads."""

import numpy as np
import pytest
from playwright.sync_api import expect

from benchmarks.serving import wait_until_idle
from cw_core import read_image
from pages.shell.registry import PAGE_REGISTRY

# Reproduces a race: the viewer's idle request follows a click, and carries stale widget values.
CLICK_THEN_SEND_IDLE_REQUEST = """button => {
  button.click();
  const buildRequest = () => ({control_name: "idle", sequence_number: Date.now()});
  const message = [...messageStore.values()].findLast(({data}) => data.name === "attack");
  setTimeout(() => message.sendRequest(buildRequest()), 30);
}"""


def navigate_to_page(page, label):
    group = next(entry.group for entry in PAGE_REGISTRY if entry.label == label)
    page.get_by_role("button", name=group).click()
    link = page.get_by_role("link").filter(has=page.get_by_text(label, exact=True))
    link.click()
    expect(link).to_be_hidden()
    wait_until_idle(page)


def download_file(page, label, output_directory):
    with page.expect_download() as download:
        page.get_by_role("button", name=label).click()
    download.value.save_as(path := output_directory / download.value.suggested_filename)
    return path


def test_deep_link_leads_to_a_downloadable_adversarial_png(open_url, mnist, tmp_path):
    page = open_url("/logit_path?image=1&target=8&kappa=5")
    page.get_by_role("slider", name="κ").press("PageUp")
    page.wait_for_url("**kappa=10")
    navigate_to_page(page, "Attack")
    page.expect_summary.to_contain_text("turns “2” into “8”")
    page.get_by_role("radio", name="L0").click()
    page.expect_summary.to_contain_text("pixels turns “2” into “8”")
    expected_params = {"model": "mnist", "image": "1", "target": "8", "kappa": "10", "norm": "l0"}
    assert page.get_query_params() == expected_params

    page.get_by_role("button", name="Download", exact=True).click()
    png_path = download_file(page, "x′ as PNG", tmp_path)
    logits = mnist(read_image(png_path, "mnist"))[0].sort()
    assert logits.indices[-1] == 8 and logits.values[-1] - logits.values[-2] > 10
    assert np.load(download_file(page, "Arrays", tmp_path))["kappa"] == 10
    expect(page.locator("code")).to_be_in_viewport(ratio=1)
    exec(page.locator("code").inner_text(), namespace := {})
    assert namespace["result"].adversarial.equal(read_image(png_path, "mnist"))

    page.get_by_role("button", name="Close").click()
    page.get_by_role("button", name="Your own").click()
    page.locator("input[type=file]").set_input_files(png_path)
    page.expect_summary.to_contain_text("already predicts “8”")
    page.locator("input[type=file]").set_input_files(__file__)
    page.get_by_role("alert").filter(has_text="is not a PNG").click()  # fails if it is obscured


@pytest.mark.slow
def test_drawing_keeps_its_position_persists_across_pages_and_can_be_removed(open_url):
    page = open_url("/?image=1&target=9&norm=linf")
    canvas, boxes = page.get_by_role("img", name="Drawing area"), []
    for stroke in ([(70, 30), (45, 130), (180, 130)], [(140, 40), (135, 200)]):
        page.get_by_role("button", name="Your own").click()
        canvas.hover(position=dict(zip("xy", stroke[0], strict=True)))
        boxes.append(box := canvas.bounding_box())
        page.mouse.down()
        for x, y in stroke[1:]:
            page.mouse.move(box["x"] + x, box["y"] + y, steps=4)
        page.mouse.up()
        wait_until_idle(page)
        boxes.append(canvas.bounding_box())
        page.keyboard.press("Escape")
    assert all(box == boxes[0] for box in boxes)
    page.expect_summary.to_contain_text("turns “4” into “9”")
    navigate_to_page(page, "L0 elimination")
    expect(page.get_by_text("turns “4” into “9”")).to_be_visible()
    page.get_by_role("button", name="Your own").click()
    remove_button = page.get_by_role("button", name="Remove my image")
    expect(remove_button).to_be_in_viewport(ratio=1)
    popover_box = page.get_by_test_id("stPopoverBody").bounding_box()
    assert popover_box["x"] + popover_box["width"] < page.locator("h1").bounding_box()["x"]
    remove_button.click()
    expect(page.get_by_text("turns “7” into “9”")).to_be_visible()


def click_point(page, chart_name, point_index):
    point = page.locator(f".st-key-{chart_name} .points .point").nth(point_index)
    point.scroll_into_view_if_needed()
    point.hover(force=True)
    page.wait_for_timeout(300)
    point.click(force=True, delay=50)
    wait_until_idle(page)


@pytest.mark.slow
def test_clicking_a_sweep_point_opens_the_same_result(open_url):
    page = open_url("/c_and_kappa")
    wait_until_idle(page)
    annotation = page.locator(".annotation-text", has_text="L2 =").nth(3).text_content()
    click_point(page, "kappa-sweep", 3)
    page.wait_for_url("**kappa=20", timeout=10_000)
    assert page.get_query_params() == {"kappa": "20"}
    navigate_to_page(page, "Attack")
    page.expect_summary.to_contain_text(f"‖δ‖₂ = {annotation.removeprefix('L2 = ')} ")


@pytest.mark.slow
def test_browser_back_returns_from_a_cell_to_the_grid(open_url):
    page = open_url("/every_target?model=mine&image=1")
    page.get_by_text("of these 120").wait_for(timeout=120_000)
    wait_until_idle(page)
    click_point(page, "grid", 35)
    page.expect_summary.to_contain_text("into “5”")
    assert page.get_query_params()["image"] != "1"
    expect(page.get_by_text("in a batch of attacks")).to_be_visible()
    page.go_back()
    expect(page.get_by_text("of these 120")).to_be_visible()
    wait_until_idle(page)
    assert page.get_query_params() == {"model": "mine", "image": "1"}


@pytest.mark.slow
def test_history_has_one_entry_for_each_change_and_restores_it(open_url):
    page = open_url("/?image=0&target=3&norm=linf&kapa=1&c=x")
    wait_until_idle(page)
    entry_count = page.evaluate("history.length")
    assert entry_count == 2  # about:blank and this page
    for image, digit in ((1, 2), (2, 1)):
        page.get_by_role("radio", name=f"Image {image}", exact=True).evaluate(
            CLICK_THEN_SEND_IDLE_REQUEST
        )
        page.expect_summary.to_contain_text(f"turns “{digit}”")
        wait_until_idle(page)
    assert page.evaluate("history.length") == entry_count + 2
    for offset, image, digit in ((-2, 0, 7), (2, 2, 1), (-1, 1, 2), (-1, 0, 7)):
        page.evaluate(f"history.go({offset})")
        page.expect_summary.to_contain_text(f"turns “{digit}”")
        wait_until_idle(page)
        expect(page.get_by_role("radio", name=f"Image {image}", exact=True)).to_be_checked()
        expect(page.get_by_label("Image number")).to_have_value(str(image))
        assert page.get_query_params()["image"] == str(image)


@pytest.mark.slow
def test_lesson_link_scrolls_to_its_answer(open_url):
    page = open_url("/l0_elimination")
    page.get_by_role("link", name="Find out").first.click()
    expect(page.get_by_text("Does that cost anything? Yes")).to_be_in_viewport()


@pytest.mark.slow
def test_slow_attack_shows_progress_and_is_cancelled_by_stop_or_a_control(open_url):
    page = open_url("/?norm=l0&solver=paper&target=6")
    page.expect_summary.to_contain_text("steps")
    rerun_button = page.get_by_role("button", name="Run again")
    expect(rerun_button).to_be_hidden()
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_text("You stopped this run")).to_be_visible()
    expect(page.get_by_text("Attacking")).to_be_hidden()
    rerun_button.click()
    expect(page.get_by_text("Attacking")).to_be_visible()
    page.get_by_role("radio", name="Fast").click()
    expect(page.get_by_text("The fast solver took")).to_be_visible(timeout=15_000)
