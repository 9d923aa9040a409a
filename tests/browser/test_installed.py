"""Starting the app from any directory. `CW_INSTALLED` points to an installed `cw-explorer`."""

import os
import subprocess
import sys

import pytest

from benchmarks.serving import STREAMLIT_COMMAND, start_server
from cw_core.locations import APP_ROOT, PRETRAINED


@pytest.mark.slow
def test_command_serves_the_app_with_its_config_from_another_directory(
    browser, tmp_path, monkeypatch
):
    command = (
        [os.environ["CW_INSTALLED"]]
        if "CW_INSTALLED" in os.environ
        else [sys.executable, "-m", "cw_core"]
    )
    if len(command) > 1:
        monkeypatch.setenv("PYTHONPATH", str(APP_ROOT))
    image_path = PRETRAINED / "samples" / "imagenet" / "Egyptian cat" / "cat.png"
    arguments = ["attack", image_path, "--model", "cifar10", "--target", "ship"]
    assert "“ship”" in subprocess.check_output(
        [*command, *arguments], cwd=tmp_path, encoding="utf-8"
    )

    with start_server([*command, "app"], tmp_path, "--") as server, browser.new_page() as page:
        page.goto(f"{server.url}/distillation")
        page.wait_for_selector(".finding:visible", timeout=90_000)
        assert not page.get_by_test_id("stSidebarNav").count()
        assert not page.get_by_role("button", name="Deploy").count()


@pytest.mark.slow
def test_running_a_page_file_shows_only_the_start_instructions(browser, tmp_path):
    command = (*STREAMLIT_COMMAND, str(APP_ROOT / "pages" / "transfer.py"))
    with start_server(command, tmp_path) as server, browser.new_page() as page:
        page.goto(server.url)
        page.get_by_text("streamlit run app.py").wait_for()
        assert not page.locator("h1, [data-testid=stException], [data-testid=stSidebar]").count()
