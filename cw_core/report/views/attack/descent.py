"""The chart of one attack's optimisation trace, and the frames that replay it."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from cw_core import size_policy
from cw_core.display import colours
from cw_core.display.quantities import NORM_NAMES, format_distance, format_number
from cw_core.engine.result import Result
from cw_core.report.plotting.chart import Chart, Figure, build_axis, split_span
from cw_core.report.plotting.frames import Frame, FrameImage, subsample_indices
from cw_core.report.plotting.images import create_thumbnail, downsample_perturbation

DESCENT_CHART_NAME = "descent"
MIN_DEFINED_FRACTION = 0.3  # of the steps: τ or c gets no panel if it is defined at fewer
_MARGIN_LABEL = "margin"
_LOG_SCALE_LABELS = ("c", "τ", "L0 distance")


def plot_descent(result: Result) -> Figure:
    """Plot the distance, the margin, and τ or c against the step, in one panel each.

    Each panel has two Plotly traces: its curve, and a marker that the frames move.
    """
    trace, curves, chart = result.trace[0], _select_curves(result), Chart(270, top=10)
    row_spans = split_span(len(curves), 0.08)[::-1]
    step_range = [-0.02 * trace.steps, 1.02 * trace.steps]
    for (label, values), rows in zip(curves.items(), row_spans, strict=True):
        is_bottom, y_axis = rows[0] == 0, build_axis(label, nticks=4)
        if label in _LOG_SCALE_LABELS and (decade_count := _count_decades(values)) > 1.5:
            y_axis = build_axis(label, type="log", dtick=math.ceil(decade_count / 3))
        x_axis = build_axis("step" if is_bottom else "", showticklabels=is_bottom, range=step_range)
        panel = chart.add_panel(x_axis, y_axis, rows=rows)
        panel.add_line(trace.step.float(), values, colours.OURS, 2, hovertemplate="%{y:.3g}")
        panel.add_markers([], [], colours.TARGET, hoverinfo="skip")
        if label == _MARGIN_LABEL:
            panel.add_reference_line("κ", y=float(result.kappa), colour=colours.TARGET)
    return chart.build_figure()


def build_descent_frames(result: Result) -> Sequence[Frame]:
    """Return frames for evenly spaced iterates, followed by one for the result.

    The result is the best iterate, which need not be the last.
    """
    trace, x = result.trace[0], result.original[0]
    curves = [values.tolist() for values in _select_curves(result).values()]

    def build_frame(
        image: Tensor, distance: float, margin: float, position_label: str, index: int | None
    ) -> Frame:
        """Build the frame of iterate `index`. If `index` is None, hide the chart's markers."""
        marker_x = [] if index is None else [int(trace.step[index])]
        markers = {
            2 * panel_index + 1: {"x": marker_x, "y": [] if index is None else [values[index]]}
            for panel_index, values in enumerate(curves)
        }
        delta, caption = downsample_perturbation(image - x), format_distance(distance, result.norm)
        images = (
            FrameImage(
                create_thumbnail(image), "Iterate x + δ", caption=f"margin {format_number(margin)}"
            ),
            FrameImage(delta, "Perturbation δ, magnified", caption=caption, is_signed=True),
        )
        return Frame(
            images, position_label=position_label, trace_updates={DESCENT_CHART_NAME: markers}
        )

    distances, margins, steps = trace.distance.tolist(), trace.margin.tolist(), trace.step.tolist()
    frames = [
        build_frame(trace.image[i] / 255, distances[i], margins[i], f"step {steps[i]:,}", i)
        for i in subsample_indices(len(steps), size_policy.MAX_DESCENT_FRAME_COUNT.select(x.shape))
    ]
    distance, margin = float(result.compute_distances()[result.norm]), float(result.margin)
    final_label = "the result" if result.success else "best attempt"
    return [*frames, build_frame(result.adversarial[0], distance, margin, final_label, None)]


def _select_curves(result: Result) -> dict[str, Tensor]:
    """Return the series to plot, by axis label. Values that a log scale cannot show are NaN."""
    trace = result.trace[0]
    curves = {f"{NORM_NAMES[result.norm]} distance": trace.distance, _MARGIN_LABEL: trace.margin}
    # A restart can begin under another norm, whose τ or c says nothing about this attack.
    label, values = ("τ", trace.tau) if result.norm == "linf" else ("c", trace.c)
    if (values > 0).float().mean() >= MIN_DEFINED_FRACTION:
        curves[label] = values
    return {
        label: values.where(values > 0, torch.nan) if label in _LOG_SCALE_LABELS else values
        for label, values in curves.items()
    }


def _count_decades(values: Tensor) -> float:
    """Return the number of powers of ten that the finite `values` span."""
    finite_values = values[values.isfinite()]
    return float((finite_values.max() / finite_values.min()).log10()) if len(finite_values) else 0
