"""Clients that speak Streamlit's protocol and render nothing, for load tests."""

import itertools
import json
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

from streamlit.proto.BackMsg_pb2 import BackMsg
from streamlit.proto.ForwardMsg_pb2 import ForwardMsg
from websockets.sync.client import ClientConnection, connect

from benchmarks.measurement import measure_seconds
from benchmarks.serving import Server

IDLE_POLL_SECONDS = 0.7  # as IDLE_POLL_MILLISECONDS in the viewer's connection.js
_sequence_numbers = itertools.count(1)


class SessionClient:
    """One browser session. Only `open_link` leaves the Attack page."""

    def __init__(self, socket: ClientConnection) -> None:
        self.socket, self.query = socket, ""
        self.viewer_message: dict[str, Any] = {}  # the latest value of each field
        self.series = b""  # the latest that the viewer was sent
        self.fragment_id = self.transport_id = ""

    def load_page(self, query: str) -> float:
        """Return the seconds until the page's script has finished."""
        self.query = query
        return measure_seconds(lambda: self._rerun_script(BackMsg()))

    def open_link(self, link: str) -> None:
        """Request PAGE?QUERY, and return without waiting for it."""
        message = BackMsg()
        message.rerun_script.page_name, _, message.rerun_script.query_string = link.partition("?")
        self.socket.send(message.SerializeToString())

    def send_viewer_request(self, **fields: object) -> None:
        message = BackMsg()
        message.rerun_script.fragment_id = self.fragment_id
        request = fields | {"sequence_number": next(_sequence_numbers)}
        widgets = message.rerun_script.widget_states.widgets
        widgets.add(id=self.transport_id, json_value="{}")
        widgets.add(
            id=f"$$STREAMLIT_INTERNAL_KEY_{self.transport_id}__events",
            json_trigger_value=json.dumps([{"event": "request", "value": request}]),
        )
        self._rerun_script(message)

    def poll_while_idle(self, seconds: float) -> None:
        """Wait for `seconds`, and poll until the slider's marks arrive, as a browser does."""
        deadline = time.monotonic() + seconds
        while (
            time.monotonic() + IDLE_POLL_SECONDS < deadline and self.viewer_message["marks"] is None
        ):
            time.sleep(IDLE_POLL_SECONDS)
            self.send_viewer_request(control_name="idle")
        time.sleep(max(0, deadline - time.monotonic()))

    @property
    def summary(self) -> str:
        """The sentence that the viewer shows."""
        return str(self.viewer_message["frames"][0]["summary"])

    def _rerun_script(self, request: BackMsg) -> None:
        request.rerun_script.query_string = self.query
        self.socket.send(request.SerializeToString())
        while True:
            response = ForwardMsg.FromString(self.socket.recv(600, decode=False))
            element = response.delta.new_element
            if element.HasField("exception"):
                raise RuntimeError(f"The page ?{self.query} raised: {element.exception.message}")
            if response.delta.fragment_id and element.HasField("bidi_component"):
                self.fragment_id = response.delta.fragment_id
                self.transport_id = element.bidi_component.id
                text, _, attachment = element.bidi_component.bytes.partition(b"\0")
                self.viewer_message |= json.loads(text)
                self.series = attachment or self.series
            if response.HasField("script_finished"):
                return


@contextmanager
def connect_clients(server: Server, client_count: int) -> Iterator[list[SessionClient]]:
    url = f"{server.url.replace('http', 'ws')}/_stcore/stream"
    options: dict[str, Any] = {"max_size": None, "max_queue": None, "proxy": None}
    with ExitStack() as stack:
        sockets = [stack.enter_context(connect(url, **options)) for _ in range(client_count)]
        yield [SessionClient(socket) for socket in sockets]


@contextmanager
def repeat_in_background(
    clients: Sequence[SessionClient], action: Callable[[SessionClient], object]
) -> Iterator[None]:
    """Call `action` in a loop, on one thread per client, until the context exits."""
    stop_event = threading.Event()

    def repeat_action(client: SessionClient) -> None:
        while not stop_event.is_set():
            action(client)

    with ThreadPoolExecutor(len(clients)) as pool:
        futures = [pool.submit(repeat_action, client) for client in clients]
        try:
            yield
        finally:
            stop_event.set()
    for future in futures:
        future.result()
