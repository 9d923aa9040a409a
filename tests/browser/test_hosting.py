"""The nginx configuration of docs/hosting.md, in front of the app, on loopback."""

import shutil
import socket
import subprocess
from contextlib import contextmanager
from urllib.parse import urlsplit

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from benchmarks.serving import APP_COMMAND, start_server, wait_until_listening
from tests.test_docs import read_code_blocks

NGINX = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
TEMPORARY_PATH_KINDS = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")


@contextmanager
def start_nginx(app_url, directory):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    (server_block,) = read_code_blocks("docs/hosting.md", "nginx")
    paths = " ".join(f"{kind}_temp_path {directory}/{kind};" for kind in TEMPORARY_PATH_KINDS)
    (config_path := directory / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {directory}/pid; events {{}}\n"
        f"http {{ access_log off; {paths} server {{ listen 127.0.0.1:{port};\n"
        f"{server_block.replace('http://127.0.0.1:8501', app_url)} }} }}"
    )
    process = subprocess.Popen([NGINX, "-c", config_path, "-e", "stderr"])
    try:
        assert wait_until_listening(process, port)
        yield f"http://localhost:{port}/explorer/"
    finally:
        process.kill()
        process.wait()


@pytest.mark.slow
@pytest.mark.skipif(not NGINX, reason="nginx is not installed")
def test_pages_links_and_uploads_work_under_a_base_path(browser, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (900, 900, 3), np.uint8)
    Image.fromarray(noise).save(upload_path := tmp_path / "noise.png")
    assert upload_path.stat().st_size > 2**20  # nginx's default limit
    options = "--server.baseUrlPath", "explorer", "--server.allowedHosts", "localhost"
    with (
        start_server((*APP_COMMAND, *options)) as server,
        start_nginx(server.url, tmp_path) as url,
        browser.new_context() as context,
    ):
        context.set_default_timeout(90_000)
        page, responses = context.new_page(), []
        page.on("response", lambda response: responses.append(response))
        page.goto(f"{url}?model=cifar10&image=0&target=3")
        page.wait_for_selector(".finding:visible")
        page.get_by_role("button", name="Your own").click()
        page.locator("input[type=file]").set_input_files(upload_path)
        page.wait_for_url("**image=own**")

        page.goto(f"{url}logit_path?model=mnist&image=0&target=3")
        page.wait_for_selector(".finding:visible")
        expect(page.locator(".js-plotly-plot").first).to_be_visible()
        links = page.locator("a[href]").evaluate_all("links => links.map(link => link.href)")
    local_links = [link for link in links if urlsplit(link).hostname == "localhost"]
    assert local_links and all(link.startswith(url.rstrip("/")) for link in local_links)
    assert [each.status for each in responses if "upload_file" in each.url] == [204]
