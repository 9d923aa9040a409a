"""The viewer's controls, and parsing of the browser's messages about their state."""

import base64
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Slider(NamedTuple):
    name: str
    label: str
    options: Sequence[str]  # a few hundred make the slider appear continuous
    value: str | None  # one of `options`; None disables the slider
    on_release: Callable[[str], object]  # receives the option, before the page reruns
    series_id: str = ""  # if it has a series of previews: changes with the settings that decide it
    prefetch_series: bool = False  # request the series at once, and not on the first drag


class SliderMark(NamedTuple):
    """An annotation below one option of a slider."""

    option: str
    text: str


@dataclass(frozen=True)
class Brush:
    """A brush that paints on the first image, or on its own canvas if the viewer has no frame.

    Attributes:
        layer: C×H×W in [0, 1], the painted values. The page stores them between reruns.
        tools: By button label, the increment (out of 255) that a stroke adds to each value.
        radius: In pixels of `layer`.
        on_release: Receives the layer when a stroke ends, before the page reruns.
        presets: By button label, a layer that replaces `layer`.
        is_mask: Draw `layer` as a tint over the image instead of replacing the image, and start
            with no tool selected.
    """

    layer: Tensor
    tools: Mapping[str, int]
    radius: float
    on_release: Callable[[Tensor], object]
    presets: Mapping[str, Tensor] = field(default_factory=dict)
    is_mask: bool = False


class PointerState(NamedTuple):
    """The state of the control that is being dragged."""

    control_name: str  # a slider's name, or "brush"
    option: str = ""  # set for a slider
    layer: Tensor | None = None  # set for the brush


def parse_pointer_state(
    message: Any, sliders: Sequence[Slider], brush: Brush | None
) -> PointerState | None:
    """Return the state in a browser's `message`, or None if it matches no current control."""
    match message:
        case {"control_name": "brush", "layer": str(encoded_layer)} if brush:
            buffer = bytearray(base64.b64decode(encoded_layer))
            if len(buffer) == brush.layer.numel():
                layer = torch.frombuffer(buffer, dtype=torch.uint8).view(brush.layer.shape)
                return PointerState("brush", layer=layer / 255)
        case {"control_name": str(name), "option": str(option)}:
            if any(name == slider.name and option in slider.options for slider in sliders):
                return PointerState(name, option)
    return None
