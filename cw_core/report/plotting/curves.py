"""Plot success rate and distance against a setting, with every failure marked."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from cw_core.display import colours
from cw_core.display.quantities import LEVEL_COUNT, NORM_NAMES
from cw_core.experiments.trials import Trial
from cw_core.report.plotting.chart import FONT, Panel, Spec, build_axis

SUCCESS_AXIS = build_axis("success rate", tickformat=".0%", range=[-0.06, 1.06])
# Each curve is thinner than the previous one, so that overlapping curves stay visible.
LINE_WIDTHS = (7, 3.5, 1.5)


def build_distance_axis(norm: str, title: str = "", **options: Any) -> Spec:
    """Return an axis for the values of `convert_to_axis_units`. `options` are Plotly attributes."""
    title = title or ("pixels changed (L0)" if norm == "l0" else f"{NORM_NAMES[norm]} distance")
    suffix = f"/{LEVEL_COUNT}" if norm == "linf" else ""
    return build_axis(title, rangemode="tozero", ticksuffix=suffix, automargin=True, **options)


def convert_to_axis_units[Distance: (float, Tensor)](distance: Distance, norm: str) -> Distance:
    """Return an L∞ `distance` in multiples of 1/255, and any other unchanged."""
    return distance * LEVEL_COUNT if norm == "linf" else distance


def add_curve(
    panel: Panel,
    points: Mapping[float, float],
    colour: str,
    name: str = "",
    width: float = 3.5,
    success_counts: Sequence[tuple[int, int]] = (),
) -> None:
    """Add a line with a marker at each point.

    Args:
        panel: the panel to draw in.
        points: the y value at each x value.
        colour: a CSS colour.
        name: the legend entry, if there is one.
        width: the line width, in pixels.
        success_counts: the number of successes and of attacks at each point. A point with some
            failures gets a hollow marker and a label. One with no success gets a cross at y = 0.
    """
    labels = [
        f"{success_count} of {attack_count}" if 0 < success_count < attack_count else ""
        for success_count, attack_count in success_counts
    ]
    marker = {"size": 6 + 1.3 * width, "line": {"width": 2, "color": colour}}
    panel.add_line(
        list(points), list(points.values()), colour, width,
        mode="lines+markers+text", text=labels, textposition="top center", textfont=FONT,
        marker=marker | {"symbol": ["circle-open" if label else "circle" for label in labels]},
        unselected={"marker": {"opacity": 1}}, cliponaxis=False,
        name=name, showlegend=bool(name), hovertemplate="%{x:.3~g}: %{y}<extra></extra>",
    )  # fmt: skip
    failed_xs = [
        x
        for x, (success_count, _) in zip(points, success_counts, strict=False)
        if not success_count
    ]
    if failed_xs:
        options = {"hovertemplate": "%{x:.3~g}: failed<extra></extra>", "cliponaxis": False}
        panel.add_markers(failed_xs, [0] * len(failed_xs), colours.FAILURE, 12, "x", **options)


def add_success_curve(panel: Panel, trials: Mapping[float, Trial[Any]], *style: Any) -> None:
    """Plot the success rate at each x. `style` is the colour, name and width for `add_curve`."""
    add_curve(panel, {x: trial.success_rate for x, trial in trials.items()}, *style)


def add_distance_curve(panel: Panel, trials: Mapping[float, Trial[Any]]) -> None:
    """Plot the mean distance of the successes at each x."""
    success_counts = [(trial.success_count, len(trial)) for trial in trials.values()]
    distances = {
        x: convert_to_axis_units(trial.mean_distance, trial.first_result.norm)
        for x, trial in trials.items()
    }
    add_curve(panel, distances, colours.OURS, success_counts=success_counts)


def add_paper_curve(panel: Panel, points: Mapping[float, float], name: str = "") -> None:
    """Plot reference values from the paper as a dashed line."""
    panel.add_line(
        list(points), list(points.values()), colours.PAPER, 2, "dash", mode="lines+markers",
        marker={"symbol": "diamond", "size": 8}, name=name, showlegend=bool(name), hoverinfo="skip",
    )  # fmt: skip
