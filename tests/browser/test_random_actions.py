"""After any sequence of actions, a page shows what a fresh load of its URL shows."""

import random
import time

import pytest
from playwright.sync_api import TimeoutError as PlaywrightTimeoutError

from benchmarks.serving import IDLE_SELECTOR, drag_slider, wait_until_idle
from tests.browser.conftest import start_app

pytestmark = pytest.mark.slow

ACTION_COUNT = 8
ACTION_TIMEOUT_MILLISECONDS = 15_000
SETTLING_TIMEOUT_SECONDS = 180
UNDOWNLOADED_NETWORK = "ImageNet photos, Inception v3"
START_PATHS = ("/?model=mine&image=0&target=3", "/logit_path?model=mine&image=0&target=3")
CAPTURE_SOCKET = """() => {
  const send = WebSocket.prototype.send;
  WebSocket.prototype.send = function (data) { window.socket = this; send.call(this, data); };
}"""
READ_STATE = """() => {
  const read = (selector, getValue) =>
    [...document.querySelectorAll(selector)].filter((e) => e.checkVisibility()).map(getValue);
  return {
    url: location.href,
    texts: read("h1, .stHtml p, .finding, figcaption, .metrics, .bars", (e) => e.textContent),
    images: read(".canvas-container > canvas:first-child", (e) => e.toDataURL()),
    charts: read(".js-plotly-plot", (e) => JSON.stringify(e.data.map(({x, y}) => [x, y]))),
    inputs: read("[role=combobox], [type=number], [type=range]", (e) => e.value),
    selections: read("[role=radio]", (e) => e.ariaChecked),
    faults: read(".stException, .viewer.stale, [data-stale=true]", (e) => e.textContent),
  };
}"""


@pytest.fixture(scope="module")
def app_url(tmp_path_factory):
    """The URL of an app that has downloaded no weights."""
    with start_app(HF_HUB_CACHE=str(tmp_path_factory.mktemp("hub")), HF_HUB_OFFLINE="1") as url:
        yield url


def select_network(page, label):
    page.get_by_role("combobox", name="Network").click()
    page.keyboard.type(label)
    page.get_by_role("option", name=label, exact=True).click()


def change_network(page, generator):
    select_network(page, generator.choice(["mine", "MNIST digits, no defence"]))


def visit_undownloaded_network(page, _):
    select_network(page, UNDOWNLOADED_NETWORK)
    page.get_by_text("not on this machine").wait_for()
    select_network(page, "mine")


def change_control(page, generator):
    label = generator.choice(["L2", "L∞", "Image 1", "Image 2", "Image 4"])
    page.get_by_role("radio", name=label, exact=True).click()


def drag_kappa(page, generator):
    slider, end = page.get_by_role("slider", name="κ"), generator.uniform(0, 0.2)
    slider.hover()
    drag_slider(page, slider, 0.1, end, 0.3)
    page.mouse.up()


def stop_slow_attack(page, _):
    page.get_by_role("radio", name="Paper").click()
    page.get_by_role("button", name="Stop").click()
    page.get_by_role("radio", name="Fast").click()


def go_back(page, _):
    page.evaluate("navigation.canGoBack && history.back()")


def reconnect(page, _):
    page.evaluate("window.socket?.close()")


ACTIONS = (
    change_control,
    change_network,
    visit_undownloaded_network,
    drag_kappa,
    stop_slow_attack,
    go_back,
    reconnect,
)


def perform_random_actions(page, generator):
    """Perform every action once and one of them twice, mostly without waiting for the results."""
    page.evaluate(CAPTURE_SOCKET)
    page.set_default_timeout(ACTION_TIMEOUT_MILLISECONDS)
    for action in generator.sample([*ACTIONS, generator.choice(ACTIONS)], ACTION_COUNT):
        action_generator = random.Random(generator.random())
        try:
            action(page, action_generator)
        except PlaywrightTimeoutError:  # the control is absent or disabled in the current state
            print("skipped:", end=" ")
            page.keyboard.press("Escape")
        print(action.__name__, page.url)
        page.wait_for_timeout(generator.choice([0, 100, 1000]))
    page.set_default_timeout(1000 * SETTLING_TIMEOUT_SECONDS)


def assert_equals_fresh_load(page):
    """Wait until `page` and a new session at its URL are both idle and show the same."""
    fresh_page, deadline = page.context.new_page(), time.monotonic() + SETTLING_TIMEOUT_SECONDS
    while True:
        if fresh_page.url != page.url:
            fresh_page.goto(page.url)
        fresh_page.wait_for_selector(".finding:visible, p.notice", timeout=90_000)
        state, expected_state = page.evaluate(READ_STATE), fresh_page.evaluate(READ_STATE)
        is_idle = all(each.locator(IDLE_SELECTOR).count() for each in (page, fresh_page))
        if (is_idle and state == expected_state) or time.monotonic() > deadline:
            break
        page.wait_for_timeout(500)
    assert state == expected_state and not state["faults"]


@pytest.mark.parametrize("seed", range(2))
def test_page_ends_as_a_fresh_load_of_its_url(open_url, seed):
    page = open_url(START_PATHS[seed % len(START_PATHS)])
    wait_until_idle(page)
    perform_random_actions(page, random.Random(seed))
    assert_equals_fresh_load(page)


def test_undownloaded_network_replaces_a_result_without_an_exception(open_url):
    page = open_url("/?model=mnist")
    for _ in range(3):
        page.locator(".finding", has_text="turns “7”").wait_for()
        select_network(page, UNDOWNLOADED_NETWORK)
        page.get_by_role("button", name="Download them").wait_for()
        wait_until_idle(page)
        assert not page.locator(".stException, .finding:visible").count()
        page.go_back()


def test_back_while_disconnected_takes_effect_after_reconnecting(open_url):
    page = open_url(START_PATHS[1])
    page.evaluate(CAPTURE_SOCKET)
    page.get_by_role("radio", name="Image 1", exact=True).click()
    page.wait_for_url("**image=1**")
    wait_until_idle(page)
    page.evaluate("window.socket.close(), history.back()")
    page.wait_for_url("**image=0**")
    assert_equals_fresh_load(page)
