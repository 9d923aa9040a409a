"""`ImageViewer`, which consists of two Streamlit components.

The visible "viewer" component has the controls. It is outside any fragment, so releasing a control
interrupts and reruns the whole page. The invisible "transport" component delivers each new frame
to it, and sends the state of a drag in progress to a fragment, which reruns quickly.
The viewer accepts only frames with its own settings identifier, and fades any that it still shows.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from cw_core.display import colours
from cw_core.report.plotting.frames import Frame
from pages.rendering.settings_id import get_settings_id
from pages.viewer.encoding import Json, encode_frames, encode_image
from pages.viewer.inputs import Brush, PointerState, Slider, SliderMark, parse_pointer_state

_STATIC_DIRECTORY = Path(__file__).parent / "static"
STYLESHEET = (_STATIC_DIRECTORY / "viewer.css").read_text("utf-8")


def _bundle_scripts(*names: str) -> str:
    """Concatenate scripts, which then share one scope, because a component takes one module."""
    return "\n".join((_STATIC_DIRECTORY / f"{name}.js").read_text("utf-8") for name in names)


_SCRIPTS = {
    "viewer": _bundle_scripts(
        "utilities",
        "message",
        "image_view",
        "frame_view",
        "brush",
        "sliders",
        "slider_dock",
        "series",
        "connection",
        "viewer",
    ),
    "transport": _bundle_scripts("message", "transport"),
}
_PALETTE = {"darker": colours.DARKER, "unchanged": colours.UNCHANGED, "lighter": colours.LIGHTER}


def _mount_component(
    component_name: str, key: str, message: Json, attachment: bytes = b"", **callbacks: Any
) -> None:
    """Pass `message` as JSON, and any `attachment` after a zero byte.

    The data are bytes, because Streamlit tries to convert a dict's values to dataframes.
    """
    component = st.components.v2.component(
        component_name, js=_SCRIPTS[component_name], isolate_styles=False
    )
    data = json.dumps(message).encode() + (attachment and b"\0" + attachment)
    component(key=key, data=data, **callbacks)


class ImageViewer:
    """A viewer for frames, which is mounted on construction.

    Call at most one of `show_frame`, `show_scrubber` and `show_player`, once.

    Args:
        name: Unique within the page.
        sliders: Shown below the images.
        brush: Paints on the first image.
        enable_inspection_tools: Add a magnifier, a gain for δ, and a button that alternates the
            first two images.
        max_image_width: In CSS pixels at the base type size. It grows with the type.
        on_scrub: Receives the index of the frame at which the scrubber is released.
        is_interruptible: Rerun the page if a drag starts before `show_frame`. The page must then
            skip its slow work: see `get_interrupting_drag`.
    """

    def __init__(
        self,
        name: str,
        sliders: Sequence[Slider] = (),
        brush: Brush | None = None,
        enable_inspection_tools: bool = False,
        max_image_width: int = 240,
        on_scrub: Callable[[int], object] | None = None,
        is_interruptible: bool = False,
    ) -> None:
        self._name, self._sliders, self._brush, self._on_scrub = name, sliders, brush, on_scrub
        self._key, self._preview_counter = f"viewer-{name}", count()
        self._placeholder: DeltaGenerator | None = None
        self._address = {"name": name, "settings_id": get_settings_id()}
        controls_message = self._address | {
            "is_interruptible": is_interruptible,
            "sliders": [slider._asdict() | {"on_release": None} for slider in sliders],
            "brush": brush and _encode_brush(brush),
            "has_inspection_tools": enable_inspection_tools,
            "max_image_width": max_image_width,
            "has_scrub_callback": bool(on_scrub),
            "palette": _PALETTE,
            "acknowledged_release": self._get_last_release().get("sequence_number"),
        }
        self._container = st.container(key=f"viewer-container-{name}", gap=None)
        with self._container:
            _mount_component(
                "viewer", self._key, controls_message, on_release_change=self._handle_release
            )

    def get_interrupting_drag(self) -> PointerState | None:
        """Return the state of the drag that started this run and is still in progress, if any."""
        if not (release := self._get_last_release()).get("is_interruption"):
            return None
        return parse_pointer_state(release, self._sliders, self._brush)

    def show_frame(
        self,
        frame: Frame,
        compute_drag_preview: Callable[[PointerState], Frame] | None = None,
        compute_marks: Callable[[bool], Mapping[str, SliderMark] | None] | None = None,
        poll_series: Callable[[str, bool], bytes | None] | None = None,
    ) -> None:
        """Show one frame.

        Args:
            frame: Shown while no control is being dragged.
            compute_drag_preview: Returns the frame for a drag in progress. It should take well
                under a second.
            compute_marks: Returns the marks by slider name, or None while they are pending. Its
                argument says whether it should compute. While they are pending and the user is
                idle, it is called with True about once a second.
            poll_series: Given the name of a slider with a `series_id`, and whether it is being
                dragged, returns its series from `encode_series`, or None while that is pending.
        """
        key, frames_message = f"{self._key}-frames", encode_frames(frame)
        request_key = f"{key}-request"

        def store_request() -> None:
            st.session_state[request_key] = st.session_state.get(key, {}).get("request")

        @st.fragment
        def send_response() -> None:
            request = st.session_state.pop(request_key, None) or {}
            pointer = parse_pointer_state(request, self._sliders, self._brush)
            is_idle = request.get("control_name") == "idle"
            metadata = {
                "has_drag_preview": bool(compute_drag_preview),
                "sequence_number": request.get("sequence_number"),
                # After a drag that ends where it began, only this tells the browser of the rerun.
                "acknowledged_release": self._get_last_release().get("sequence_number"),
                "marks": compute_marks(is_idle) if compute_marks else {},
            }
            series = None
            if poll_series and (slider := self._find_series_slider(request)):
                series = poll_series(slider.name, slider.name == request.get("dragged_name"))
                metadata["series"] = series and {"name": slider.name, "id": slider.series_id}
            message = {} if is_idle else frames_message
            if compute_drag_preview and pointer:
                message = encode_frames(compute_drag_preview(pointer))
            self._send_message(
                key, message | metadata, attachment=series or b"", on_request_change=store_request
            )

        st.session_state.pop(request_key, None)  # a request from before the release is stale
        with self._create_transport_container():
            send_response()

    def show_scrubber(self, frames: Sequence[Frame], label: str, start_index: int = -1) -> None:
        """Send `frames` once, with a slider over them that shows each one's `position_label`."""
        self._send_animation(frames, label, start_index, has_buttons=False)

    def show_player(self, frames: Sequence[Frame], label: str, start_index: int = -1) -> None:
        """Show `frames` as `show_scrubber` does, with buttons to play and step."""
        self._send_animation(frames, label, start_index, has_buttons=True)

    def show_preview(self, frame: Frame) -> None:
        """Show an intermediate result. Call it any number of times before the final one."""
        self._placeholder = self._placeholder or self._container.empty()
        with self._create_transport_container():
            key = f"{self._key}-preview-{next(self._preview_counter)}"
            self._send_message(key, encode_frames(frame))

    def _send_animation(
        self, frames: Sequence[Frame], label: str, start_index: int, has_buttons: bool
    ) -> None:
        start_index %= len(frames)
        player = {"label": label, "start_index": start_index, "has_buttons": has_buttons}
        with self._create_transport_container():
            self._send_message(f"{self._key}-frames", encode_frames(*frames) | {"player": player})

    def _create_transport_container(self) -> DeltaGenerator:
        """Return a new container, which replaces that of the last preview."""
        return (self._placeholder or self._container).container()

    def _send_message(self, key: str, message: Json, **kwargs: Any) -> None:
        _mount_component("transport", key, message | self._address, **kwargs)

    def _find_series_slider(self, request: Json) -> Slider | None:
        """Return the slider whose series `request` asks for, if it has one."""
        sliders = (slider for slider in self._sliders if slider.series_id)
        return next((s for s in sliders if s.name == request.get("series_name")), None)

    def _get_last_release(self) -> Json:
        return st.session_state.get(self._key, {}).get("release") or {}

    def _handle_release(self) -> None:
        if (release := self._get_last_release()).get("is_interruption"):
            return
        pointer = parse_pointer_state(release, self._sliders, self._brush)
        if pointer and pointer.layer is not None and self._brush:
            self._brush.on_release(pointer.layer)
        elif pointer:
            slider = next(s for s in self._sliders if s.name == pointer.control_name)
            slider.on_release(pointer.option)
        elif self._on_scrub and isinstance(release.get("frame_index"), int):
            self._on_scrub(release["frame_index"])


def _encode_brush(brush: Brush) -> Json:
    return {
        "layer": encode_image(brush.layer),
        "tools": list(brush.tools.items()),
        "presets": [[label, encode_image(layer)] for label, layer in brush.presets.items()],
        "radius": brush.radius,
        "is_mask": brush.is_mask,
    }
