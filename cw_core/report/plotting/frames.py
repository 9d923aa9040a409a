"""The view model of the app's image viewer: frames of images, bars and text.

The field names are the JSON keys that the viewer's JavaScript reads. Text is never parsed as
markup.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from cw_core.report.plotting.chart import Figure, Spec

type TraceUpdates = Mapping[int, Spec]  # new attribute values for a figure's traces, by trace index


class FrameImage(NamedTuple):
    """One image of a frame, with its labels."""

    image: Tensor  # C×H×W in [0, 1], or in [−1, 1] if `is_signed`
    title: str = ""
    headline: str = ""  # large text under the title
    headline_colour: str = ""
    caption: str = ""  # under the image; for a signed one, the default is its range in 8-bit levels
    is_signed: bool = False  # a perturbation, normalised and drawn on the diverging colour scale
    # δ and α: the viewer draws `image` + α·δ, so frames along one line share their pixel data.
    perturbation: tuple[Tensor, float] | None = None
    mask: Tensor | None = None  # H×W booleans; the pixels outside it are greyed out
    is_failure: bool = False


class Bar(NamedTuple):
    """One bar of a frame's bar chart."""

    label: str
    fraction: float  # of the full length
    text: str
    colour: str
    previous_fraction: float | None = None  # marked by a tick


@dataclass(frozen=True, eq=False)
class Frame:
    """Everything that the viewer shows at one time."""

    images: Sequence[FrameImage] = ()
    summary: str = ""
    is_failure: bool = False  # whether `summary` reports a failed attack
    bars: Sequence[Bar] = ()
    bars_title: str = ""
    metrics: Mapping[str, str] = field(default_factory=dict)  # formatted values by name
    position_label: str = ""  # the frame's position in its sequence, such as "step 12"
    trace_updates: Mapping[str, TraceUpdates] = field(default_factory=dict)  # by chart name
    is_equation: bool = False  # whether `images` are x, x′ and δ, to be shown as x + δ = x′


def apply_trace_updates(figure: Figure, updates: TraceUpdates) -> Figure:
    """Return a copy of `figure` with a frame's `updates` applied.

    Apply those of the viewer's initial frame before rendering a chart, so that the two agree.
    """
    data = [trace | updates.get(index, {}) for index, trace in enumerate(figure["data"])]
    return figure | {"data": data}


def subsample_indices(count: int, max_count: int) -> list[int]:
    """Return at most `max_count` evenly spaced indices from 0 to `count` − 1, both included."""
    return sorted({round(index * (count - 1) / (max_count - 1)) for index in range(max_count)})
