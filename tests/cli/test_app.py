import json
import os

import pytest
from streamlit import config
from streamlit.web.server.starlette.starlette_websocket import is_host_allowed

from tests.cli.conftest import run_cli, write_defence_module


@pytest.fixture(autouse=True)
def _stub_server(monkeypatch):
    """Let Streamlit load its configuration, but start no server."""
    monkeypatch.setattr("streamlit.web.bootstrap.run", lambda *_: None)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    for name in ("_config_options", "_main_script_path"):  # restored after the test
        monkeypatch.setattr(config, name, getattr(config, name))


def start_app(arguments):
    with pytest.raises(SystemExit, match="0"):
        run_cli(f"app {arguments}")


@pytest.mark.parametrize(
    ("arguments", "host"),
    [
        ("", "localhost:8501"),
        ("--address 0.0.0.0", "192.168.1.20:8501"),
        ("--address lectern.example", "lectern.example:8501"),
        ("--address fd00::5", "[fd00::5]:8501"),
    ],
)
def test_app_accepts_the_host_that_it_is_shared_at_and_no_other_domain(arguments, host):
    start_app(arguments)
    assert is_host_allowed(host) and not is_host_allowed("other.example:8501")


def test_defences_are_validated_and_passed_to_the_pages(capsys):
    write_defence_module()
    assert run_cli("app --defence my_defence.absent") == 2
    assert "my_defence.py" in capsys.readouterr().err
    start_app("--defence my_defence.posterise --defence jpeg:30")
    assert json.loads(os.environ["CW_DEFENCES"]) == ["my_defence.posterise", "jpeg:30"]
