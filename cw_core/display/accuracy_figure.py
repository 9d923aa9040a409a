"""Robust accuracy against ε, as a figure and as a short text table."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Protocol

import numpy as np
from torch import Tensor
lazy from matplotlib.artist import Artist
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure
lazy from matplotlib.ticker import MaxNLocator

from cw_core.display import colours
from cw_core.display.quantities import (
    NORM_NAMES,
    format_count,
    format_norm_value,
    format_percent,
)
from cw_core.display.tables import format_text_table, shorten_name

PIXEL_DESCRIPTIONS = {True: "8-bit pixels", False: "real-valued pixels"}  # by `quantize`
MAX_POINT_COUNT = 400  # per curve
MAX_NAME_LENGTH = 60
LINE_STYLES = ("-", "--", "-.", ":")  # with the markers, these tell curves apart in greyscale
MARKERS = ("o", "s", "^", "D", "v")


class AccuracyMeasurement(Protocol):
    """The part of `Robustness` that this module reads."""

    @property
    def draws(self) -> Tensor: ...
    @property
    def broken(self) -> Tensor: ...
    @property
    def norm(self) -> str: ...
    @property
    def quantize(self) -> bool: ...
    @property
    def eps(self) -> tuple[float, ...] | None: ...
    def accuracy(self, eps: float) -> float: ...
    def interval(self, eps: float) -> tuple[float, float]: ...


def paint_accuracy_figure(
    results: Mapping[str, AccuracyMeasurement],
    figure: Figure,
    marked_epsilons: Sequence[float] = (),
    denominator: int | None = None,
) -> None:
    """Plot robust accuracy with its 95% interval, at the width of a journal column.

    A result that was measured only at its `eps` gets those points, and no curve between them.

    Args:
        results: by model name, which may be empty. They share a threat model.
        marked_epsilons: the values that get a marker on each curve.
        denominator: labels the ε axis in fractions, such as 8/255. None labels it in decimals.
    """
    first = next(iter(results.values()))
    max_epsilon = 1.08 * max([*marked_epsilons, *map(_find_max_epsilon, results.values())]) or 1
    figure.set_size_inches(4.8, 3.3 + 0.18 * len(results))
    figure.set_layout_engine("constrained")
    axes, handles = figure.subplots(), []
    styles = cycle(colours.SERIES), cycle(LINE_STYLES), cycle(MARKERS)
    for result, colour, line_style, marker in zip(results.values(), *styles, strict=False):
        if result.eps is None:
            handles.append(_paint_curve(axes, result, max_epsilon, colour, line_style))
            accuracy = _measure_percentages(result, marked_epsilons)[0]
            axes.plot(marked_epsilons, accuracy, marker, color=colour, markersize=3.5)
        else:
            handles.append(_paint_points(axes, result, colour, marker))
    unit = "pixels changed" if first.norm == "l0" else f"{NORM_NAMES[first.norm]} distance"
    axes.set_xlabel(f"ε ({unit}; {PIXEL_DESCRIPTIONS[first.quantize]})")
    axes.set_ylabel("Robust accuracy (%), 95% interval")
    axes.set(xlim=(-0.02 * max_epsilon, max_epsilon), ylim=(-2, 102))
    if denominator or first.norm == "l0":
        _label_fractions(axes, max_epsilon, denominator or 1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3, linewidth=0.5)
    labels = [_format_legend_label(name, result) for name, result in results.items()]
    figure.legend(handles, labels, loc="outside upper left", frameon=False)


def _list_finite_distances(result: AccuracyMeasurement) -> list[float]:
    return result.draws[result.draws.isfinite()].tolist()


def _find_max_epsilon(result: AccuracyMeasurement) -> float:
    """Return the largest ε worth showing. The farthest 2% of the distances would flatten a plot."""
    if result.eps is not None:
        return max(result.eps)
    return float(np.quantile(_list_finite_distances(result) or [0], 0.98))


def _measure_percentages(result: AccuracyMeasurement, epsilons: Sequence[float]) -> np.ndarray:
    """Return three rows: the accuracy at each of `epsilons`, and its lower and upper bounds."""
    values = [(result.accuracy(epsilon), *result.interval(epsilon)) for epsilon in epsilons]
    return 100 * np.array(values).reshape(-1, 3).T


def _paint_curve(
    axes: Axes, result: AccuracyMeasurement, max_epsilon: float, colour: str, line_style: str
) -> Artist:
    steps = (distance for distance in _list_finite_distances(result) if distance < max_epsilon)
    # Broken images count as robust at ε = 0 only, so the accuracy can drop right after it.
    epsilons = sorted({0, 1e-6 * max_epsilon, *steps, max_epsilon})
    if len(epsilons) > MAX_POINT_COUNT:
        epsilons = np.linspace(0, max_epsilon, MAX_POINT_COUNT).tolist()
    accuracy, lower, upper = _measure_percentages(result, epsilons)
    axes.fill_between(epsilons, lower, upper, step="post", color=colour, alpha=0.15, linewidth=0)
    return axes.step(epsilons, accuracy, where="post", color=colour, linestyle=line_style)[0]


def _paint_points(axes: Axes, result: AccuracyMeasurement, colour: str, marker: str) -> Artist:
    epsilons = sorted({0, *(result.eps or ())})
    accuracy, lower, upper = _measure_percentages(result, epsilons)
    axes.vlines(epsilons, lower, upper, color=colour, alpha=0.4, linewidth=2.5)
    return axes.plot(epsilons, accuracy, marker, color=colour, markersize=5)[0]


def _label_fractions(axes: Axes, max_epsilon: float, denominator: int) -> None:
    """Put the ticks of the ε axis at round multiples of 1/`denominator`."""
    locator = MaxNLocator(6, steps=[1, 2, 4, 5, 10], integer=True)
    max_numerator = denominator * max_epsilon
    numerators = [n for n in locator.tick_values(0, max_numerator) if 0 <= n <= max_numerator]
    suffix = f"/{denominator}" if denominator > 1 else ""
    labels = [f"{numerator:g}{suffix}" if numerator else "0" for numerator in numerators]
    axes.set_xticks([numerator / denominator for numerator in numerators], labels)


def _describe_images(result: AccuracyMeasurement) -> str:
    broken_count = int(result.broken.sum())
    warning = f"; attack broken on {broken_count:,}" if broken_count else ""
    return format_count(len(result.draws), "image") + warning


def _format_legend_label(name: str, result: AccuracyMeasurement) -> str:
    images = _describe_images(result)
    return f"{shorten_name(name, MAX_NAME_LENGTH)} ({images})" if name else images


def format_accuracy_summary(result: AccuracyMeasurement, usual_epsilons: Sequence[float]) -> str:
    """Return a table of the clean accuracy, and that at the result's `eps` or `usual_epsilons`."""
    rows = [
        {
            "ε": format_norm_value(epsilon, result.norm, with_decimal=True) if epsilon else "clean",
            "accuracy": format_percent(result.accuracy(epsilon)),
            "95% interval": " to ".join(map(format_percent, result.interval(epsilon))),
        }
        for epsilon in sorted({0, *(result.eps or usual_epsilons)})
    ]
    threat_model = f"{NORM_NAMES[result.norm]}, {PIXEL_DESCRIPTIONS[result.quantize]}"
    return f"Robustness ({threat_model}; {_describe_images(result)})\n{format_text_table(rows)}"
