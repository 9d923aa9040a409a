"""The model's decision regions on a plane through x and x′."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from cw_core.display import colours
from cw_core.display.quantities import format_distance
from cw_core.experiments.decision_map import DecisionMap
from cw_core.experiments.targets import get_source_and_target
from cw_core.report.formatting import format_class
from cw_core.report.plotting.chart import Chart, Figure, Panel, build_axis, escape_label

OTHER_CLASS_COLOURS = ("#8d96a0", "#b9c0c7", "#6d7680", "#d3d8dd")
IMAGE_LABELS = ("x", "x′", "x″")
UPSAMPLED_RESOLUTION = 70  # the approximate number of points on each axis after interpolation


def describe_decision_map(decision_map: DecisionMap, class_names: Sequence[str]) -> str:
    """State where each attack ends, and where the prediction changes along a random axis."""
    sentences = []
    for label, result, coordinates in zip(
        IMAGE_LABELS[1:], decision_map.results, decision_map.image_coordinates[1:], strict=False
    ):
        prediction = format_class(class_names, int(result.logits.argmax()))
        target = format_class(class_names, get_source_and_target(result)[1])
        location = f"{format_distance(float(coordinates.norm()), 'l2')} from x"
        subject = "The attack" if label == "x′" else "A second attack"
        sentences.append(
            f"{subject} reaches the region of {prediction} at {label}, {location}."
            if result.success
            else f"{subject}, towards {target}, failed: {label} is in the region of {prediction}, "
            f"{location}."
        )
    if decision_map.has_random_axis:
        sentences.append(_describe_random_axis(decision_map))
    return " ".join(sentences)


def _describe_random_axis(decision_map: DecisionMap) -> str:
    offsets = decision_map.orthogonal_coordinates
    origin_column = decision_map.parallel_coordinates.abs().argmin()
    predictions = decision_map.logits[:, :, origin_column].argmax(0)
    changed_offsets = offsets[predictions != int(decision_map.results[0].original_logits.argmax())]
    if len(changed_offsets):
        distance = format_distance(float(changed_offsets.abs().min()), "l2")
        return f"In a random direction, the prediction changes at {distance}."
    distance = format_distance(float(offsets[[0, -1]].abs().min()), "l2")
    return f"In a random direction, the prediction is still unchanged at {distance}."


def plot_decision_map(decision_map: DecisionMap, class_names: Sequence[str]) -> Figure:
    """Plot the decision regions, the optimiser's trajectory, and the position of each image."""
    chart, result = Chart(470, top=10), decision_map.results[0]
    factor = UPSAMPLED_RESOLUTION // len(decision_map.parallel_coordinates)
    parallel = _upsample_grid(decision_map.parallel_coordinates[None], factor)[0]
    orthogonal = _upsample_grid(decision_map.orthogonal_coordinates[None], factor)[0]
    y_title = "L2 distance orthogonal to δ"
    if decision_map.has_random_axis:
        y_title = "L2 distance in a random direction"
    panel = chart.add_equal_aspect_panel(
        build_axis("L2 distance along δ", range=parallel[[0, -1]].tolist()),
        build_axis(y_title, range=orthogonal[[0, -1]].tolist()),
    )
    logits = _upsample_grid(decision_map.logits, factor)
    top_logits, top_classes = logits.topk(2, dim=0)
    class_colours = {}
    for region_index, class_index in enumerate(top_classes[0].unique().tolist()):
        colour = colours.get_class_colour(class_index, *get_source_and_target(result))
        if colour == colours.NEUTRAL:
            colour = OTHER_CLASS_COLOURS[region_index % len(OTHER_CLASS_COLOURS)]
        class_colours[class_index] = colour
        other_logits = torch.where(top_classes[0] == class_index, top_logits[1], top_logits[0])
        margins, name = logits[class_index] - other_logits, escape_label(class_names[class_index])
        _add_decision_region(panel, parallel, orthogonal, margins, colour, name)
    panel.add_line(
        decision_map.trajectory[:, 0],
        decision_map.trajectory[:, 1],
        colours.OURS,
        2,
        mode="lines+markers",
        marker={"size": 4},
        hoverinfo="skip",
        name="the optimiser’s path, projected onto this plane",
        showlegend=True,
    )
    predictions = [int(result.original_logits.argmax())]
    predictions += [int(attack_result.logits.argmax()) for attack_result in decision_map.results]
    panel.add_trace(
        type="scatter",
        mode="markers+text",
        x=decision_map.image_coordinates[:, 0],
        y=decision_map.image_coordinates[:, 1],
        text=[
            f"<b>{label}: “{escape_label(class_names[prediction])}”</b>"
            for label, prediction in zip(IMAGE_LABELS, predictions, strict=False)
        ],
        textposition=["bottom center", "bottom right", "top center"],
        textfont={"size": 18},
        marker={
            "size": 11,
            "color": [class_colours.get(prediction, colours.NEUTRAL) for prediction in predictions],
            "line": {"color": "white", "width": 2},
        },
        hoverinfo="skip",
        cliponaxis=False,
    )
    return chart.build_figure()


def _upsample_grid(values: Tensor, factor: int) -> Tensor:
    """Interpolate `values`, C×W or C×H×W, so that each interval is divided into `factor`.

    The original grid points are kept, and with them the predictions for x and each attack's image.
    """
    size = [(point_count - 1) * factor + 1 for point_count in values.shape[1:]]
    mode = "linear" if len(size) == 1 else "bilinear"
    return interpolate(values[None], size, mode=mode, align_corners=True)[0]


def _add_decision_region(
    panel: Panel, parallel: Tensor, orthogonal: Tensor, margins: Tensor, colour: str, name: str
) -> None:
    """Fill the region where a class's margin is positive, and label it if it is large enough.

    Args:
        parallel: the W coordinates along δ.
        orthogonal: the H coordinates along the other axis.
        margins: H×W, the class's logit minus the largest other logit.
    """
    panel.add_trace(
        type="contour", x=parallel, y=orthogonal, z=margins, opacity=0.5, hoverinfo="skip",
        contours={"type": "constraint", "operation": "<", "value": 0},
        fillcolor=colour, line={"color": colour, "width": 1, "smoothing": 0},
    )  # fmt: skip
    cells = (margins > 0).nonzero().float()
    if len(cells) > 0.015 * margins.numel():
        label_anchor = torch.stack([cells[:, 0].quantile(0.8), cells[:, 1].mean()])
        row, column = cells[(cells - label_anchor).norm(dim=1).argmin()].long()
        position = float(parallel[column]), float(orthogonal[row])
        panel.add_annotation(f"<b>“{name}”</b>", *position, font={"size": 18})
