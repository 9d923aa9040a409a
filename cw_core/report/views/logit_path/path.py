"""The logits and probabilities along the line from x to x′."""

import math
from collections.abc import Sequence

from torch import Tensor
from torch.nn.functional import pad

from cw_core.display import colours
from cw_core.experiments.logit_path import ALPHA_EXTENSION, Crossing, LogitPath
from cw_core.experiments.targets import is_misclassified
from cw_core.report.formatting import format_class
from cw_core.report.plotting.chart import (
    Chart,
    Figure,
    Panel,
    build_axis,
    escape_label,
    format_coloured_text,
)
from cw_core.report.plotting.frames import Frame, FrameImage
from cw_core.report.views.attack.result import build_prediction_image, select_displayed_classes

ALPHA_AXIS = build_axis(
    "α, the fraction of δ added", tickvals=[0, 0.5, 1], ticktext=["0 (x)", "0.5", "1 (x′)"]
)
# A logit rises steadily if it stays within this fraction of its rise from a straight line.
MAX_STEADY_DEVIATION = 0.15


def build_path_image(
    path: LogitPath, index: int, class_names: Sequence[str], x: Tensor, delta: Tensor
) -> FrameImage:
    """Return the image x + α·δ at `path.alphas[index]`, with its prediction.

    Args:
        x: the original image, C×H×W.
        delta: the perturbation, C×H×W. Pass the same two tensor objects for every point of a
            path, so that they are sent to the browser once.
    """
    image = build_prediction_image(
        x, path.logits[index], class_names, path.source_class, path.target_class, "x + α·δ"
    )
    return image._replace(perturbation=(delta, float(path.alphas[index])))


def build_path_animation(
    path: LogitPath, class_names: Sequence[str], chart_name: str
) -> tuple[Figure, list[Frame]]:
    """Return the chart of logits and probabilities against α, and a frame for each α."""
    chart, source_class, target_class = Chart(400), path.source_class, path.target_class
    alpha_axis = ALPHA_AXIS | {"range": [-ALPHA_EXTENSION, 1 + ALPHA_EXTENSION]}
    logit_panel = chart.add_panel(alpha_axis, build_axis("logit"), "Logits", (0, 0.53))
    probability_panel = chart.add_panel(
        alpha_axis, build_axis("", tickformat=".0%", side="right"), "Probabilities", (0.58, 1)
    )
    cursor_traces = [
        _add_class_curves(logit_panel, path, path.logits, class_names),
        _add_class_curves(probability_panel, path, path.logits.softmax(1), class_names),
    ]
    for class_index, point_index, anchor in (
        (source_class, 0, "left"),
        (target_class, -1, "right"),
    ):
        colour = colours.get_class_colour(class_index, source_class, target_class)
        label = format_coloured_text(f"“{escape_label(class_names[class_index])}”", colour)
        position = float(path.alphas[point_index]), float(path.logits[point_index, class_index])
        logit_panel.add_annotation(label, *position, font={"size": 16}, xanchor=anchor, yshift=14)
    if kappa := float(path.result.kappa):
        other_logit = float(path.result.logits[0, target_class] - path.result.margin)
        logit_panel.add_line(
            [1, 1], [other_logit, other_logit + kappa], colours.SUCCESS, 6, hoverinfo="skip"
        )
        label = format_coloured_text(f"κ = {kappa:g}", colours.SUCCESS)
        logit_panel.add_annotation(label, 1, other_logit + kappa / 2, xanchor="left", xshift=6)

    x, delta = path.result.original[0], path.result.delta[0]
    return chart.build_figure(), [
        Frame(
            [build_path_image(path, index, class_names, x, delta)],
            position_label=f"α = {alpha:.2f}".replace("-", "−"),
            trace_updates={
                chart_name: {trace: {"x": [round(alpha, 4)] * 2} for trace in cursor_traces}
            },
        )
        for index, alpha in enumerate(path.alphas.tolist())
    ]


def _add_class_curves(
    panel: Panel, path: LogitPath, values: Tensor, class_names: Sequence[str]
) -> int:
    """Plot `values` (points×classes) against α, and return the index of the cursor's trace."""
    source_and_target = path.source_class, path.target_class
    displayed_classes = select_displayed_classes(path.logits, *source_and_target)
    # The other classes share one NaN-separated trace, since each trace slows the cursor down.
    other_classes = [i for i in displayed_classes if i not in source_and_target]
    other_values = pad(values[:, other_classes].T, (0, 1), value=math.nan).flatten()
    alphas = pad(path.alphas, (0, 1)).repeat(len(other_classes))
    names = [escape_label(class_names[i]) for i in other_classes for _ in range(len(values) + 1)]
    template = "%{y:.3g} “%{text}”<extra></extra>"
    panel.add_line(alphas, other_values, colours.NEUTRAL, 1.2, text=names, hovertemplate=template)
    for i in dict.fromkeys(source_and_target):
        colour, name = colours.get_class_colour(i, *source_and_target), escape_label(class_names[i])
        panel.add_line(path.alphas, values[:, i], colour, 3.5, name=name, hovertemplate="%{y:.3g}")
    for crossing in filter(None, dict.fromkeys([path.source_exit, path.target_entry])):
        panel.add_reference_line(x=crossing.alpha)
    y_range = [float(values[:, displayed_classes].min()), float(values[:, displayed_classes].max())]
    return panel.add_line([], y_range, colours.CURSOR, 4, hoverinfo="skip")


def describe_logit_path(path: LogitPath, class_names: Sequence[str]) -> str:
    """State how linear the target's logit is in α, and where the prediction changes."""
    source, target = (format_class(class_names, i) for i in (path.source_class, path.target_class))
    if is_misclassified(path.result):
        crossings = f"The network already misclassifies this {source} at x"
    elif not path.source_exit:
        crossings = f"The network predicts {source} at every α"
    elif path.source_exit == path.target_entry:
        crossings = (
            f"The prediction flips from {source} to {target} at {_format_alpha(path.source_exit)}"
        )
    else:
        other = format_class(class_names, path.source_exit.prediction)
        crossings = (
            f"The prediction leaves {source} for {other} at {_format_alpha(path.source_exit)}"
        )
        if path.target_entry:
            crossings += f", and reaches {target} at {_format_alpha(path.target_entry)}"
        elif path.target_class != path.source_class:
            crossings += f", and never reaches {target}"
    return f"From x to x′, the logit of {target} {_describe_trend(path)}. {crossings}."


def _describe_trend(path: LogitPath) -> str:
    """Describe the target's logit from x to x′. Pearson's r exceeds 0.9 even for a sharp bend."""
    if math.isnan(path.pearson_r):
        return "does not change"
    is_inside = (path.alphas >= 0) & (path.alphas <= 1)
    logits, r_text = path.logits[is_inside, path.target_class], f"(r = {path.pearson_r:.3f})"
    if (rise := logits[-1] - logits[0]) <= 0:
        return f"ends no higher than it starts {r_text}"
    fractions = (logits - logits[0]) / rise
    if (fractions - path.alphas[is_inside]).abs().max() <= MAX_STEADY_DEVIATION:
        return f"rises steadily {r_text}"
    if not 0 <= (first_half := float(fractions[len(fractions) // 2])) <= 1:
        return f"both rises and falls {r_text}"
    return f"rises unevenly {r_text}, with {1 - first_half:.0%} of its rise in the second half"


def _format_alpha(crossing: Crossing) -> str:
    """Format the crossing's α. A value below 1 is never rounded up to 1."""
    return f"α = {crossing.alpha if crossing.alpha == 1 else min(crossing.alpha, 0.999):.3g}"
