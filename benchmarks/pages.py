"""Measure in Chromium the start-up time, the latency of a click, and the frame rate of a drag."""

import argparse
import tempfile
import time
from collections.abc import Sequence
from itertools import product
from statistics import median
from typing import NamedTuple

from playwright.sync_api import Page

from benchmarks.measurement import print_table
from benchmarks.serving import (
    CLI_COMMAND,
    IDLE_SELECTOR,
    Server,
    drag_slider,
    launch_chromium,
    start_server,
    wait_until_idle,
)
from pages.shell.registry import PAGE_REGISTRY


class SliderDrag(NamedTuple):
    page_path: str
    slider_label: str
    start: float  # a fraction of the slider's width, as is `end`
    end: float
    series_name: str = ""  # if the slider has a series


TARGETS = (2, 4, 5, 6, 8, 9, 0, "least-likely", "runner-up")
DEFAULT_MODEL_NAMES = ("mnist", "cifar10", "imagenet-mobilenet", "imagenet-resnet18")
DRAG_SECONDS = 3
DRAGS = {
    "κ": SliderDrag("", "κ", 0.0, 0.5, "kappa"),
    "c": SliderDrag("", "c:", 0.1, 0.8, "c"),
    "α": SliderDrag("logit_path", "α", 0.0, 1.0),
}
PARTS = "startup", "experiments", "clicks", "drags"
EXPERIMENT_PATHS = {
    "The grid of Every target": "every_target?model=mnist",
    "The curves of Defences": "defences?model=mnist&norm=linf&defence=bits:3",
}
STARTUP_SELECTORS = {
    "first picture": ".canvas-container",
    "finished": ".st-key-descent .main-svg",
    "series of κ": '.viewer[data-series~="kappa"]',
}
GALLERY_SELECTOR = ".st-key-gallery button"
LATENCY_COLUMNS = "first picture", "finished", "cached, first picture", "cached, finished"

# Clicks, and resolves to the seconds until the first new image and until the last DOM mutation.
TIME_CLICK_SCRIPT = """(button, idleSelector) => new Promise(resolve => {
  const startTime = performance.now();
  const getSummary = () => document.querySelector(".finding:not(:empty)")?.textContent;
  const initialSummary = getSummary();
  let firstTime = null, lastTime = startTime;
  const observer = new MutationObserver(mutations => {
    const isWithin = selector => mutation => mutation.target.closest?.(selector);
    if (mutations.every(isWithin(".marks"))) return;  // computed later, while the session is idle
    lastTime = performance.now();
    const summary = getSummary();
    const isNew = summary && summary !== initialSummary && !summary.includes("no success yet");
    if (isNew && mutations.some(isWithin(".main-svg, .viewer"))) firstTime ??= lastTime;
  });
  const main = document.querySelector("[data-testid=stMain]");
  observer.observe(main, {subtree: true, childList: true});
  button.click();
  const timer = setInterval(() => {
    if (performance.now() - lastTime < 600 || !document.querySelector(idleSelector)) return;
    clearInterval(timer);
    observer.disconnect();
    resolve([((firstTime ?? lastTime) - startTime) / 1000, (lastTime - startTime) / 1000]);
  }, 50);
})"""
# Counts the animation frames in which the slider's viewer showed another result.
COUNT_FRAMES_SCRIPT = """slider => {
  const viewer = slider.closest(".viewer") ?? document.querySelector(".viewer.inspectable");
  const readText = () =>
    Array.from(viewer.querySelectorAll(".finding, .frame-view"), part => part.textContent).join();
  let previousText = readText();
  const countFrame = () => {
    const text = readText();
    [window.frameCount, previousText] = [window.frameCount + (text !== previousText), text];
    window.counterId = requestAnimationFrame(countFrame);
  };
  cancelAnimationFrame(window.counterId);
  window.frameCount = 0;
  countFrame();
}"""
SELECTED_INDEX_SCRIPT = "buttons => buttons.findIndex(button => button.ariaChecked === 'true')"


def time_image_click(page: Page, index: int) -> tuple[float, float]:
    """Return the seconds until the first new image, and until the page is finished."""
    button = page.locator(GALLERY_SELECTOR).nth(index)
    first_seconds, last_seconds = button.evaluate(TIME_CLICK_SCRIPT, IDLE_SELECTOR)
    return first_seconds, last_seconds


def open_page(page: Page, url: str) -> None:
    page.goto(url)
    wait_until_idle(page)
    page.wait_for_timeout(800)


def benchmark_clicks(
    page: Page, server: Server, model_names: Sequence[str], include_all_pages: bool
) -> None:
    rows = []
    for model_name in model_names:
        page_count = len(PAGE_REGISTRY) if include_all_pages and model_name == model_names[0] else 1
        for page_index, entry in enumerate(PAGE_REGISTRY[:page_count]):
            # A distinct target keeps each page from finding another's result in the cache.
            path, target = entry.name if page_index else "", TARGETS[page_index % len(TARGETS)]
            open_page(page, f"{server.url}/{path}?model={model_name}&target={target}")
            initial_index = page.locator(GALLERY_SELECTOR).evaluate_all(SELECTED_INDEX_SCRIPT)
            uncached = time_image_click(page, 1)
            cached = [time_image_click(page, index) for index in (initial_index, 1, initial_index)]
            latencies = *uncached, *map(median, zip(*cached, strict=True))
            cells = zip(LATENCY_COLUMNS, (f"{latency:.2f}" for latency in latencies), strict=True)
            rows.append({"network": model_name, "page": entry.label} | dict(cells))
    print_table("Seconds from choosing another image", rows)


def benchmark_experiments(page: Page, server: Server) -> None:
    """Time the parts that do not depend on the image, and are computed once for each server."""
    open_page(page, f"{server.url}/?model=mnist")  # loads the libraries and the model
    rows = []
    for name, path in EXPERIMENT_PATHS.items():
        start_time = time.perf_counter()
        page.goto(f"{server.url}/{path}")
        wait_until_idle(page)
        rows.append({"experiment": name, "seconds": f"{time.perf_counter() - start_time:.1f}"})
    print_table("From opening the link to the finished page", rows)


def measure_frame_rates(page: Page, drag: SliderDrag) -> str:
    """Return the frame rate of a drag and, once its series has arrived, that of the way back."""
    slider = page.get_by_role("slider", name=drag.slider_label).first
    slider.scroll_into_view_if_needed()

    def measure_rate(start: float, end: float) -> str:
        slider.evaluate(COUNT_FRAMES_SCRIPT)
        drag_slider(page, slider, start, end, DRAG_SECONDS)
        return f"{page.evaluate('window.frameCount') / DRAG_SECONDS:.1f}"

    start_time, text = time.perf_counter(), measure_rate(drag.start, drag.end)
    if drag.series_name:
        page.wait_for_selector(f'.viewer[data-series~="{drag.series_name}"]')
        seconds = time.perf_counter() - start_time
        text += f", then {measure_rate(drag.end, drag.start)} (by {seconds:.0f} s)"
    page.mouse.up()
    wait_until_idle(page)
    return text


def benchmark_drags(page: Page, server: Server, model_names: Sequence[str]) -> None:
    rows = [{"network": model_name} for model_name in model_names]
    for row, (name, drag) in product(rows, DRAGS.items()):
        open_page(page, f"{server.url}/{drag.page_path}?model={row['network']}&target=5")
        row[name] = measure_frame_rates(page, drag)
    print_table("Frames a second during a first drag, and then with its series", rows)


def benchmark_startup(page: Page) -> None:
    """Time the opening page and a drag of κ on it, in two starts that share a disk cache."""
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        for name in ("first", "second"):
            page.goto("about:blank")
            start_time = time.perf_counter()
            with start_server(CLI_COMMAND, flag_prefix="--", cache_directory=directory) as server:
                page.goto(server.url)
                row = {"start": name}
                for milestone, selector in STARTUP_SELECTORS.items():
                    page.wait_for_selector(selector)
                    row[milestone] = f"{time.perf_counter() - start_time:.1f}"
                rows.append(row | {"κ, frames a second": measure_frame_rates(page, DRAGS["κ"])})
    print_table("Seconds from starting the server", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", default=DEFAULT_MODEL_NAMES, help="all pages run on the first"
    )
    parser.add_argument("--short", action="store_true", help="click only on the Attack page")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    with launch_chromium() as page:
        page.set_default_timeout(300_000)  # the curves of the Defences page take a minute
        if "startup" in options.only:
            benchmark_startup(page)
        with start_server() as server:
            if "experiments" in options.only:
                benchmark_experiments(page, server)
            if "clicks" in options.only:
                benchmark_clicks(page, server, options.models, include_all_pages=not options.short)
            if "drags" in options.only:
                benchmark_drags(page, server, options.models)


if __name__ == "__main__":
    main()
