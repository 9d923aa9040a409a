"""Pointer input on the Inside the network page."""

import re

import pytest
from playwright.sync_api import expect

from benchmarks.serving import drag_slider, wait_until_idle

VIEWER = ".st-key-viewer-container-feature-maps"
LOGIT_CHANGE = "document.querySelector('.js-plotly-plot')?.data?.[1].y.at(-1)"


@pytest.mark.slow
def test_curves_follow_alpha_and_a_click_opens_a_layer(open_url):
    page = open_url("/inside_network?model=mnist&image=0&target=3")
    page.wait_for_function(f"{LOGIT_CHANGE} > 0.3")
    wait_until_idle(page)
    drag_slider(page, page.locator(f"{VIEWER} .player input"), 1, 0, 0.2)
    page.wait_for_function(f"{LOGIT_CHANGE} === 0")
    expect(page.locator(f"{VIEWER} .metrics")).to_contain_text("changes by 0%")
    page.mouse.up()
    expect(page).to_have_url(re.compile("alpha=0$"))
    wait_until_idle(page)
    page.locator(".js-plotly-plot .scatterlayer .point").nth(1).click(force=True)
    expect(page).to_have_url(re.compile("layer=1$"))
    expect(page.get_by_text("32 channels of 26×26")).to_be_visible()
