"""Record docs/demo.gif from the running app: an ImageNet attack, a drag of κ, and a defence.

Every frame is a screenshot, with a circle for the pointer. Waiting times are left out.
"""

import io

from PIL import Image, ImageDraw
from playwright.sync_api import Locator, Page, expect

from benchmarks.serving import launch_chromium, start_server, wait_until_idle
from cw_core.locations import APP_ROOT
from cw_core.models.building import fetch_weights
from cw_core.models.registry import load_card

DEFENCES_PATH = "defences?model=imagenet-mobilenet&image=1&target=859&kappa=9&defence=jpeg:50"
OFFSCREEN_POSITION = -20.0, -20.0
KAPPAS = (7, 4, 2, 0, 2, 4, 7, 10, 14, 18, 22, 26, 30, 35, 40)
SLIDER_MAX_KAPPA = 50


class ScreenRecorder:
    def __init__(self, page: Page) -> None:
        self.page, self.pointer_position = page, OFFSCREEN_POSITION
        self.frames: list[Image.Image] = []
        self.frame_milliseconds: list[int] = []

    def move_pointer(self, control: Locator, fraction: float) -> None:
        """Move the pointer to `fraction` of the width of `control`."""
        box = control.bounding_box()
        assert box, f"{control} is not visible."
        x = box["x"] + 8 + fraction * (box["width"] - 16)
        self.pointer_position = x, box["y"] + box["height"] / 2
        self.page.mouse.move(*self.pointer_position)

    def click_control(self, control: Locator) -> None:
        """Click `control`, and wait until the viewer's summary has changed."""
        self.move_pointer(control, 1)
        self.capture_frame(0.5)
        summary = self.page.locator(".viewer .finding:visible").first
        previous_text = summary.inner_text()
        control.click()
        expect(summary).not_to_have_text(previous_text)
        wait_until_idle(self.page)

    def capture_frame(self, display_seconds: float) -> None:
        frame = Image.open(io.BytesIO(self.page.screenshot())).convert("RGB")
        ImageDraw.Draw(frame, "RGBA").circle(self.pointer_position, 12, "#00000044", "black", 2)
        self.frames.append(frame)
        self.frame_milliseconds.append(round(1000 * display_seconds))

    def open_url(self, url: str) -> None:
        self.page.goto(url)
        self.page.wait_for_selector(".canvas-container")
        wait_until_idle(self.page)
        self.pointer_position = OFFSCREEN_POSITION


def record_demo(recorder: ScreenRecorder, url: str) -> None:
    page = recorder.page
    expect.set_options(timeout=120_000)
    recorder.open_url(url)
    recorder.capture_frame(3.5)

    recorder.click_control(page.get_by_role("link", name="7 into 3"))
    recorder.capture_frame(1.2)
    slider, metrics = page.get_by_role("slider", name="κ"), page.locator(".metrics").first
    recorder.move_pointer(slider, KAPPAS[0] / SLIDER_MAX_KAPPA)
    page.mouse.down()
    for kappa in KAPPAS[1:]:
        previous_text = metrics.inner_text()
        recorder.move_pointer(slider, kappa / SLIDER_MAX_KAPPA)
        expect(metrics).not_to_have_text(previous_text, use_inner_text=True)
        recorder.capture_frame(1.2 if kappa in (0, KAPPAS[-1]) else 0.2)
    page.mouse.up()

    recorder.open_url(f"{url}/{DEFENCES_PATH}")
    for label in ("Naive attack", "Adaptive attack"):
        recorder.capture_frame(3)
        recorder.click_control(page.get_by_role("radio", name=label))
    recorder.capture_frame(4)


def main() -> None:
    fetch_weights(load_card("imagenet-mobilenet"))  # without them, the app opens on CIFAR-10
    with start_server() as server, launch_chromium() as page:
        record_demo(recorder := ScreenRecorder(page), server.url)
    first, *rest = (frame.quantize(method=Image.Quantize.MAXCOVERAGE) for frame in recorder.frames)
    path = APP_ROOT / "docs" / "demo.gif"
    first.save(
        path, save_all=True, append_images=rest, duration=recorder.frame_milliseconds, loop=0
    )


if __name__ == "__main__":
    main()
