"""The figure x + δ = x′, labelled with the predictions, the distances and the colour scale."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
lazy from matplotlib.axes import Axes
lazy from matplotlib.colors import LinearSegmentedColormap
lazy from matplotlib.figure import Figure, SubFigure
lazy from matplotlib.image import AxesImage

from cw_core.display import colours
from cw_core.display.perturbation import compute_colour_limit, select_strongest_channel
from cw_core.display.quantities import (
    LEVEL_COUNT,
    NORM_NAMES,
    format_norm_value,
    format_probability,
)
from cw_core.display.tables import shorten_name

# The layout of a row, in inches from its bottom left corner. At 300 dpi an image spans 672 dots,
# a whole number for each pixel of MNIST, CIFAR-10 and ImageNet.
WIDTH, ROW_HEIGHT, HEADING_HEIGHT = 8.0, 3.6, 0.3
IMAGE_SIDE, IMAGE_BOTTOM, IMAGE_LEFTS = 2.24, 0.98, (0.14, 2.88, 5.62)
MIN_RASTER_SIDE = 672  # some viewers blur an enlarged image, so it is stored already enlarged
MAX_NAME_LENGTH = 40
MUTED_COLOUR = "#555555"


class Prediction(NamedTuple):
    class_name: str
    probability: float


class FigureRow(NamedTuple):
    """The attack on one image."""

    original: Tensor  # C×H×W in [0, 1], on the CPU
    adversarial: Tensor
    original_prediction: Prediction
    prediction: Prediction
    distances: Mapping[str, float]  # ‖δ‖ by norm, in the order shown
    failure: str = ""  # a sentence, if `adversarial` is only the best attempt
    heading: str = ""


def paint_attack_figure(rows: Sequence[FigureRow], figure: Figure) -> None:
    """Draw x + δ = x′ for each of `rows`, from top to bottom."""
    heights = [ROW_HEIGHT + HEADING_HEIGHT * bool(row.heading) for row in rows]
    figure.set_size_inches(WIDTH, sum(heights))
    subfigures = figure.subfigures(len(rows), squeeze=False, hspace=0, height_ratios=heights)
    for row, subfigure, height in zip(rows, subfigures[:, 0], heights, strict=True):
        _paint_row(row, _Canvas(subfigure, height))


class _Canvas:
    """One row's part of the figure, addressed in inches."""

    def __init__(self, figure: SubFigure, height: float) -> None:
        self.figure, self.height = figure, height

    def add_text(self, x: float, y: float, text: str, size: float, **options: Any) -> None:
        options = {"ha": "center", "va": "center", "size": size, **options}
        self.figure.text(x / WIDTH, y / self.height, text, **options)

    def add_axes(self, left: float, bottom: float, width: float, height: float) -> Axes:
        bounds = left / WIDTH, bottom / self.height, width / WIDTH, height / self.height
        return self.figure.add_axes(bounds)

    def add_image(self, left: float, title: str, image: Tensor, **options: Any) -> AxesImage:
        """Draw H×W or H×W×3 `image` below `title`. `options` are those of `imshow`."""
        axes = self.add_axes(left, IMAGE_BOTTOM, IMAGE_SIDE, IMAGE_SIDE)
        axes.set(xticks=[], yticks=[])
        axes.spines[:].set(color=colours.NEUTRAL, linewidth=0.5)
        self.add_text(left + IMAGE_SIDE / 2, IMAGE_BOTTOM + IMAGE_SIDE + 0.17, title, 12)
        factor = math.ceil(MIN_RASTER_SIDE / max(image.shape[:2]))
        enlarged = image.repeat_interleave(factor, 0).repeat_interleave(factor, 1)
        return axes.imshow(enlarged.numpy(), interpolation="none", **options)


def _paint_row(row: FigureRow, canvas: _Canvas) -> None:
    original_left, delta_left, adversarial_left = IMAGE_LEFTS
    if row.heading:
        y = ROW_HEIGHT + HEADING_HEIGHT / 3
        canvas.add_text(original_left, y, row.heading, 11, ha="left", weight="bold")
    title = "Failed attempt x′" if row.failure else "Adversarial example x′"
    is_changed = row.prediction.class_name != row.original_prediction.class_name
    colour = colours.TARGET if is_changed else colours.SOURCE
    _paint_prediction(
        canvas, original_left, "Original image x", row.original, row.original_prediction,
        colours.SOURCE,
    )  # fmt: skip
    _paint_perturbation(canvas, delta_left, row.adversarial - row.original)
    _paint_prediction(canvas, adversarial_left, title, row.adversarial, row.prediction, colour)
    half_gap = (delta_left - original_left - IMAGE_SIDE) / 2
    for operator, left in (("+", delta_left), ("=", adversarial_left)):
        canvas.add_text(left - half_gap, IMAGE_BOTTOM + IMAGE_SIDE / 2, operator, 24)
    distances = "   ·   ".join(
        f"{NORM_NAMES[norm]} = {format_norm_value(distance, norm, with_decimal=True)}"
        + (f" pixel{'' if distance == 1 else 's'}" if norm == "l0" else "")
        for norm, distance in row.distances.items()
    )
    if row.failure:
        canvas.add_text(WIDTH / 2, 0.33, row.failure, 10, color=colours.FAILURE, weight="bold")
    canvas.add_text(WIDTH / 2, 0.15 if row.failure else 0.22, distances, 11)


def _paint_prediction(
    canvas: _Canvas, left: float, title: str, image: Tensor, prediction: Prediction, colour: str
) -> None:
    pixels = image.permute(1, 2, 0) if len(image) == 3 else image.mean(0)
    canvas.add_image(left, title, (255 * pixels).round().byte(), cmap="gray", vmin=0, vmax=255)
    name = f"“{shorten_name(prediction.class_name, MAX_NAME_LENGTH)}”"
    centre, size = left + IMAGE_SIDE / 2, min(14, 260 / len(name))  # a long name keeps its width
    canvas.add_text(centre, IMAGE_BOTTOM - 0.19, name, size, color=colour, weight="bold")
    confidence = f"{format_probability(prediction.probability)} confidence"
    canvas.add_text(centre, IMAGE_BOTTOM - 0.42, confidence, 10, color=MUTED_COLOUR)


def _paint_perturbation(canvas: _Canvas, left: float, delta: Tensor) -> None:
    """Draw `delta` (C×H×W) above its colour scale, whose ends say whether it saturates."""
    plane = select_strongest_channel(delta)
    limit, levels = compute_colour_limit(plane), (LEVEL_COUNT * plane).round()
    stops = [
        (red / 255, green / 255, blue / 255)
        for red, green, blue in (colours.DARKER, colours.UNCHANGED, colours.LIGHTER)
    ]
    colour_map = LinearSegmentedColormap.from_list("perturbation", stops, 255)
    image = canvas.add_image(
        left, "Perturbation δ", levels, cmap=colour_map, vmin=-limit, vmax=limit
    )
    axes = canvas.add_axes(left + 0.3, IMAGE_BOTTOM - 0.17, IMAGE_SIDE - 0.6, 0.09)
    scale = canvas.figure.colorbar(image, axes, orientation="horizontal")
    bound = format_norm_value(limit / LEVEL_COUNT, "linf")
    lower = f"{'≤ ' if levels.min() < -limit else ''}−{bound}"
    upper = f"{'≥ ' if levels.max() > limit else ''}+{bound}"
    scale.set_ticks([-limit, 0, limit], labels=[lower, "0", upper])
    axes.tick_params(length=2, pad=2, width=0.5, labelcolor=MUTED_COLOUR)
    axes.spines[:].set_linewidth(0.5)
    if len(delta) > 1:
        note = "each pixel’s most changed channel"
        canvas.add_text(left + IMAGE_SIDE / 2, IMAGE_BOTTOM - 0.45, note, 8, color=MUTED_COLOUR)
