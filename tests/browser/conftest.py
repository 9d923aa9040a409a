from contextlib import ExitStack, contextmanager
from urllib.parse import parse_qsl, urlsplit

import pytest
from playwright.sync_api import expect

from benchmarks.serving import launch_chromium, start_server
from cw_core.locations import APP_ROOT

VERSION_1_DIRECTORY = APP_ROOT / "tests" / "version_1"
expect.set_options(timeout=30_000)


@contextmanager
def start_app(**environment):
    """Yield the URL of a new app. It also has a linear model, "mine", whose attacks are instant."""
    environment |= {"CW_MODELS": VERSION_1_DIRECTORY / "models", "PYTHONPATH": VERSION_1_DIRECTORY}
    with ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in environment.items():
                patch.setenv(name, str(value))
            server = stack.enter_context(start_server())
        yield server.url


@pytest.fixture(scope="session")
def app_url():
    with start_app() as url:
        yield url


@pytest.fixture(scope="module")  # Playwright occupies the thread's event loop while it runs
def browser():
    with launch_chromium() as page:
        yield page.context.browser


@pytest.fixture
def open_url(app_url, browser):
    """Return a function that opens a relative URL in a new browser context.

    The page must raise no JavaScript error and send no request to another host. It has three
    extra members: `sent_messages` (WebSocket frames to the server), `get_query_params()`, and
    `expect_summary` (Playwright's assertions on the first visible finding).
    """
    request_urls, errors, contexts = [], [], []

    def open_page(path, **context_options):
        context_options = {"viewport": {"width": 1280, "height": 720}} | context_options
        contexts.append(browser.new_context(**context_options))
        page = contexts[-1].new_page()
        page.on("request", lambda request: request_urls.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.sent_messages = []
        page.on(
            "websocket",
            lambda socket: socket.on("framesent", lambda frame: page.sent_messages.append(frame)),
        )
        page.get_query_params = lambda: dict(parse_qsl(urlsplit(page.url).query))
        page.expect_summary = expect(page.locator(".finding:visible").first)
        page.goto(app_url + path)
        page.wait_for_selector(".finding:visible", timeout=90_000)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not errors
    assert not [url for url in request_urls if not url.startswith((app_url, "data:", "blob:"))]
