"""Starting the app's server on loopback, and driving it with a real browser."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from playwright.sync_api import Locator, Page, sync_playwright

from cw_core.locations import APP_ROOT

STREAMLIT_COMMAND = (sys.executable, "-m", "streamlit", "run")
APP_COMMAND = (*STREAMLIT_COMMAND, str(APP_ROOT / "app.py"))
CLI_COMMAND = (sys.executable, "-m", "cw_core", "app")  # its flag prefix is "--"
IDLE_SELECTOR = '[data-test-script-state="notRunning"]'


class Server(NamedTuple):
    url: str
    pid: int

    def read_cpu_seconds(self) -> float:
        """Return the process's user and system time so far. It requires Linux."""
        ticks = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")

    def read_memory_megabytes(self, field: str = "VmRSS") -> float:
        """Return the process's resident memory, or with "VmHWM" its peak. It requires Linux."""
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.split(f"{field}:")[1].split()[0]) / 2**10


@contextmanager
def start_server(
    command: Sequence[str] = APP_COMMAND,
    working_directory: Path = APP_ROOT,
    flag_prefix: str = "--server.",
    cache_directory: str | None = None,
) -> Iterator[Server]:
    """Run `command` on a free port, yield once it is listening, and kill it on exit.

    Args:
        flag_prefix: precedes the `address` and `port` flags that are appended to `command`.
        cache_directory: for the app's disk cache. The default is an empty, temporary one.
    """
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    flags = [f"{flag_prefix}address=127.0.0.1", f"{flag_prefix}port={port}"]
    with tempfile.NamedTemporaryFile() as log, tempfile.TemporaryDirectory() as empty_directory:
        environment = os.environ | {
            "STREAMLIT_SERVER_HEADLESS": "true",
            "CW_CACHE": cache_directory or empty_directory,
        }
        process = subprocess.Popen(
            [*command, *flags], cwd=working_directory, env=environment, stdout=log, stderr=log
        )
        try:
            if not wait_until_listening(process, port):
                raise RuntimeError(
                    f"{command} exited with status {process.returncode} before listening "
                    f"on port {port}:\n{Path(log.name).read_text()}"
                )
            yield Server(f"http://127.0.0.1:{port}", process.pid)
        finally:
            process.kill()
            process.wait()


def wait_until_listening(process: subprocess.Popen[bytes], port: int) -> bool:
    """Return True once the loopback `port` accepts a connection, or False if `process` exits."""
    while process.poll() is None:
        with socket.socket() as client:
            if not client.connect_ex(("127.0.0.1", port)):
                return True
        time.sleep(0.02)
    return False


@contextmanager
def launch_chromium(width: int = 1280, height: int = 720) -> Iterator[Page]:
    """Yield a page of the system's Chromium, or else Playwright's. `page.context` opens more."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        context = browser.new_context(viewport={"width": width, "height": height})
        context.set_default_timeout(60_000)
        yield context.new_page()
        browser.close()


def drag_slider(page: Page, slider: Locator, start: float, end: float, seconds: float) -> None:
    """Press at `start` and move to `end`, both fractions of the width, without releasing."""
    box, start_time = slider.bounding_box(), time.monotonic()
    assert box, f"{slider} is not visible."

    def move_pointer(fraction: float) -> None:
        page.mouse.move(box["x"] + 8 + fraction * (box["width"] - 16), box["y"] + box["height"] / 2)

    move_pointer(start)
    page.mouse.down()
    while (progress := (time.monotonic() - start_time) / seconds) < 1:
        move_pointer(start + progress * (end - start))  # blocks for one animation frame
    move_pointer(end)


def wait_until_idle(page: Page) -> None:
    """Wait until the script run that an action started has finished."""
    page.wait_for_selector("h1")
    page.wait_for_timeout(400)
    page.wait_for_selector(IDLE_SELECTOR)
