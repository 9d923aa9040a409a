"""One journey in the system's Firefox, through Marionette.

Playwright's BiDi channel needs commands that Firefox ESR lacks.
"""

import shutil

import pytest
from marionette_driver import By, Wait, errors
from marionette_driver.marionette import Marionette

from benchmarks.serving import IDLE_SELECTOR

FIREFOX_PATH = shutil.which("firefox") or shutil.which("firefox-esr")
TIMEOUT_SECONDS = 180
TRANSIENT_ERRORS = (
    errors.StaleElementException,
    errors.ElementClickInterceptedException,
    errors.ElementNotInteractableException,
)
SUMMARY = ".viewer.inspectable:not(.stale) .finding"
# Whether a chart, which is scaled with the type, fills the box that the page gives it.
CHART_FILLS_ITS_BOX = """
  const chart = document.querySelector(".st-key-logit-path .js-plotly-plot:has(.xtick)");
  if (!chart) return false;
  const [inner, outer] = [chart, chart.closest(".stElementContainer")]
    .map((element) => element.getBoundingClientRect());
  return inner.height > 1.1 * chart.offsetHeight
    && Math.hypot(inner.right - outer.right, inner.bottom - outer.bottom) < 3;"""

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not FIREFOX_PATH, reason="needs Firefox")]


class FirefoxDriver(Marionette):
    def wait_until(self, condition, message):
        """Return the first truthy value of `condition()`. Retry while a rerun moves elements."""
        wait = Wait(self, TIMEOUT_SECONDS, 0.3, ignored_exceptions=TRANSIENT_ERRORS)
        return wait.until(lambda _: condition(), message=message)

    def wait_for_script(self, script, *args):
        """Return the first truthy value of the function body `script`."""
        return self.wait_until(lambda: self.execute_script(script, args), f"{script} {args}")

    def click_element(self, selector, text=""):
        self.wait_until(lambda: self.wait_for_element(selector, text).click() or True, selector)

    def wait_for_element(self, selector, text=""):
        """Return the first element of `selector` that contains `text`."""
        script = """return [...document.querySelectorAll(arguments[0])]
          .find((element) => element.textContent.includes(arguments[1]))"""
        return self.wait_for_script(script, selector, text)

    def wait_for_result(self, text):
        self.wait_for_element(f"{IDLE_SELECTOR} {SUMMARY}", text)
        self.wait_for_element(f"{IDLE_SELECTOR} .st-key-descent .ytick")  # the last element to load

    def drag_element(self, selector, start, end):
        """Drag between two fractions of the element's width, and release."""
        element = self.wait_for_element(selector)
        start_x, end_x = (round(element.rect["width"] * (x - 0.5)) for x in (start, end))
        mouse = self.actions.sequence("pointer", "mouse", {"pointerType": "mouse"})
        mouse.pointer_move(start_x, 0, origin=element).pointer_down()
        mouse.pointer_move(end_x, 0, duration=300, origin=element).pointer_up().perform()


@pytest.fixture
def firefox(tmp_path):
    driver = FirefoxDriver(
        app="fxdesktop",
        bin=FIREFOX_PATH,
        port=0,
        headless=True,
        workspace=str(tmp_path),
        gecko_log=str(tmp_path / "gecko.log"),
        startup_timeout=TIMEOUT_SECONDS,
    )
    try:
        driver.start_session()
        driver.set_window_rect(width=1920, height=1160)
        yield driver
    finally:
        driver.cleanup()


def test_drag_paint_navigate_and_go_back(app_url, firefox):
    firefox.navigate(f"{app_url}/?model=mine&image=0&target=3")
    firefox.wait_for_result("turns “7” into “3”")
    firefox.click_element(f"{SUMMARY} .term", "perturbation")
    firefox.wait_for_element("#term-tooltip:popover-open", "δ = x′ − x")

    firefox.drag_element(".slider-dock input", 0.03, 0.12)
    firefox.wait_for_script("return location.search.includes('kappa=')")
    firefox.wait_for_result("confidence")
    firefox.click_element(".tool-group button", "Paint")
    firefox.drag_element("canvas.paintable", 0.1, 0.9)
    firefox.wait_for_script("return location.search.includes('region=')")
    firefox.wait_for_result("within the mask")
    assert not firefox.find_elements(By.CSS_SELECTOR, ".stException, p.error")

    firefox.click_element(".st-key-menus button", "See an attack")
    firefox.click_element(".st-key-menu-item-logit_path a")
    firefox.wait_for_element("h1", "from x to x′")
    firefox.wait_for_script("return location.pathname.endsWith('logit_path')")
    firefox.wait_for_script(CHART_FILLS_ITS_BOX)
    firefox.execute_script("history.back()")
    firefox.wait_for_result("within the mask")
