"""The server's defence against DNS rebinding. Every request goes to its loopback address."""

from contextlib import closing
from http import HTTPStatus
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

WEBSOCKET_HEADERS = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Key": "A" * 22 + "==",
    "Sec-WebSocket-Version": "13",
}


@pytest.mark.parametrize(
    ("hostname", "expected_status"),
    [
        ("localhost", HTTPStatus.SWITCHING_PROTOCOLS),
        ("[::1]", HTTPStatus.SWITCHING_PROTOCOLS),
        ("192.0.2.254", HTTPStatus.SWITCHING_PROTOCOLS),  # as from a student's browser
        ("foreign.example", HTTPStatus.FORBIDDEN),
        ("127.0.0.1.foreign.example", HTTPStatus.FORBIDDEN),
    ],
)
def test_session_opens_only_for_localhost_and_ip_addresses(app_url, hostname, expected_status):
    url = urlsplit(app_url)
    host = f"{hostname}:{url.port}"
    headers = WEBSOCKET_HEADERS | {"Host": host, "Origin": f"http://{host}"}
    with closing(HTTPConnection(url.netloc, timeout=30)) as connection:
        connection.request("GET", "/_stcore/stream", headers=headers)
        assert connection.getresponse().status == expected_status
