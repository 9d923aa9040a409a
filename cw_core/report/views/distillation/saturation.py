"""Softmax saturation, and the soft labels that distillation trains on."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from cw_core.display import colours
from cw_core.display.quantities import format_number
from cw_core.experiments.distillation import SoftLabels
from cw_core.experiments.saturation import TEMPERATURES, Saturation
from cw_core.report.plotting.chart import (
    Chart,
    Figure,
    Spec,
    build_axis,
    escape_label,
    format_coloured_text,
    split_span,
)
from cw_core.report.plotting.frames import Frame
from cw_core.report.views.attack.result import select_displayed_classes

NETWORK_COLOURS = (colours.SUCCESS, colours.OURS)  # undistilled, distilled
ZERO_EXPONENT = -48  # an exact zero is drawn at this power of ten, below any positive float32
_HEADING_STYLE: Spec = {
    "xref": "paper",
    "yref": "paper",
    "xanchor": "center",
    "yanchor": "bottom",
    "font": {"size": 16},
}


def build_saturation_animation(
    saturations: Mapping[str, Saturation], class_names: Sequence[str], chart_name: str
) -> tuple[Figure, list[Frame]]:
    """Return the chart of logits, probabilities and gradient norms, and a frame for each T.

    Args:
        saturations: the undistilled network's measurements and then its student's, by model name.
    """
    chart, (undistilled, _) = Chart(350, top=28), saturations.values()
    source_class, tracked_class = int(undistilled.logits.argmax()), undistilled.class_index
    class_indices = select_displayed_classes(undistilled.logits[None], source_class, tracked_class)
    target_class = -1 if tracked_class == source_class else tracked_class
    bar_colours = [colours.get_class_colour(i, source_class, target_class) for i in class_indices]
    options = {"orientation": "h", "y": list(range(len(class_indices))), "hoverinfo": "skip"}
    animated_traces = []
    for (model_name, saturation), (start, end), colour in zip(
        saturations.items(), split_span(2, 0.03, (0, 0.62)), NETWORK_COLOURS, strict=True
    ):
        middle, max_logit = start + 0.5 * (end - start), float(saturation.logits.max())
        x_axis = build_axis(
            "logit", tickvals=[0, max_logit], ticktext=["0", format_number(max_logit)], tickangle=0
        )
        y_axis = _build_class_axis(class_indices, class_names, saturation is undistilled)
        panel = chart.add_panel(x_axis, y_axis, "", (start, middle - 0.025))
        heading = format_coloured_text(escape_label(model_name, 30), colour)
        panel.add_annotation(heading, (start + end) / 2, 1, **_HEADING_STYLE)
        panel.add_trace(
            type="bar", x=saturation.logits[class_indices], marker={"color": bar_colours}, **options
        )

        x_axis = build_axis("probability", range=[0, 1.02], tickvals=[0.5, 1])
        y_axis = _build_class_axis(class_indices, class_names, show_labels=False)
        panel = chart.add_panel(x_axis, y_axis, "", (middle, end))
        bar_trace = panel.add_trace(
            type="bar", marker={"color": bar_colours, "opacity": 0.45}, **options
        )
        text_x = [0.03] * len(class_indices)
        text_trace = panel.add_trace(
            type="scatter", mode="text", x=text_x, textposition="middle right", **options
        )
        animated_traces.append((saturation, bar_trace, text_trace))
    cursor_trace = _add_gradient_panel(chart, saturations)

    def build_frame(temperature_index: int, temperature: float) -> Frame:
        updates: dict[int, Spec] = {cursor_trace: {"x": [temperature] * 2}}
        for saturation, bar_trace, text_trace in animated_traces:
            probabilities = saturation.probabilities[temperature_index]
            labels = _format_probabilities(probabilities)
            updates[bar_trace] = {"x": [round(p, 4) for p in probabilities[class_indices].tolist()]}
            updates[text_trace] = {"text": [labels[i] for i in class_indices]}
        return Frame(
            summary=_describe_saturation(saturations, temperature_index),
            position_label=f"T = {temperature:g}",
            trace_updates={chart_name: updates},
        )

    return chart.build_figure(), [build_frame(i, t) for i, t in enumerate(TEMPERATURES)]


def _add_gradient_panel(chart: Chart, saturations: Mapping[str, Saturation]) -> int:
    """Plot the gradient norms against T, and return the index of the cursor's trace."""
    exponents, y_range = [0, -10, -20, -30, -40], [ZERO_EXPONENT - 2, 7]
    labels = ["1", *(f"10<sup>−{-exponent}</sup>" for exponent in exponents[1:]), "<b>0</b>"]
    y_axis = build_axis("", tickvals=[*exponents, ZERO_EXPONENT], ticktext=labels, range=y_range)
    x_axis = build_axis("temperature T", type="log", tickvals=[0.1, 1, 10, 100], range=[-1.1, 2.4])
    panel = chart.add_panel(x_axis, y_axis, "", (0.72, 1))
    panel.add_annotation("Gradient norm", 0.86, 1, **_HEADING_STYLE)
    for network_label, saturation, colour in zip(
        ("undistilled", "distilled"), saturations.values(), NETWORK_COLOURS, strict=True
    ):
        for gradient_source, norms, dash in (
            ("softmax", saturation.softmax_gradient_norms, "solid"),
            ("logits", saturation.logit_gradient_norms, "dot"),
        ):
            label = f"{network_label}, through {gradient_source}"
            panel.add_line(
                list(TEMPERATURES), norms.log10().clamp(min=ZERO_EXPONENT), colour, 3, dash,
                name=label, showlegend=True, hoverinfo="skip",
            )  # fmt: skip
    return panel.add_line([], y_range, colours.CURSOR, 4, hoverinfo="skip")


def _describe_saturation(saturations: Mapping[str, Saturation], temperature_index: int) -> str:
    (undistilled_name, undistilled), (student_name, student) = saturations.items()
    logit_ratio = float(student.logits.abs().mean() / undistilled.logits.abs().mean())
    zero_count = int((student.probabilities[temperature_index] == 0).sum())
    softmax_norm = float(student.softmax_gradient_norms[temperature_index])
    logit_norm = float(student.logit_gradient_norms[temperature_index])
    return (
        f"At T = {TEMPERATURES[temperature_index]:g}, the gradient norm of {student_name} is "
        f"{format_number(softmax_norm) if softmax_norm else 'exactly 0'} through softmax, and "
        f"{format_number(logit_norm)} through the logits. Its logits are "
        f"{format_number(logit_ratio)} times those of {undistilled_name}, and "
        f"{zero_count or 'none'} of its probabilities round to 0."
    )


def plot_soft_labels(labels: SoftLabels, temperature: int, class_names: Sequence[str]) -> Figure:
    """Plot the three probability vectors side by side, on a logarithmic scale."""
    chart = Chart(340, top=52)
    class_indices = list(range(len(class_names)))
    titles = (
        f"Teacher at T = {temperature}",
        f"Student at T = {temperature}",
        "Deployed student, at T = 1",
    )
    x_axis = build_axis(
        "probability",
        type="log",
        range=[-16, 11],
        tickvals=[1e-15, 1e-10, 1e-5, 1],
        ticktext=[*(f"10<sup>−{exponent}</sup>" for exponent in (15, 10, 5)), "1"],
    )
    spans = split_span(len(labels), 0.05)
    for title, probabilities, columns in zip(titles, labels, spans, strict=True):
        y_axis = _build_class_axis(class_indices, class_names, show_labels=columns[0] == 0)
        panel = chart.add_panel(x_axis, y_axis, title, columns)
        prediction = int(probabilities.argmax())
        panel.add_trace(
            type="bar",
            orientation="h",
            x=probabilities.clamp(min=1e-16),
            y=class_indices,
            marker={"color": [colours.get_class_colour(i, prediction, -1) for i in class_indices]},
            hoverinfo="skip",
        )
        panel.add_trace(
            type="scatter",
            mode="text",
            x=[3] * len(class_indices),
            y=class_indices,
            text=_format_probabilities(probabilities),
            textposition="middle right",
            hoverinfo="skip",
        )
    return chart.build_figure()


def describe_soft_labels(labels: SoftLabels, student_name: str) -> str:
    """Compare the probability mass outside the top class for the teacher and the student."""
    teacher_mass = _sum_non_top_probabilities(labels.teacher)
    student_mass = _sum_non_top_probabilities(labels.student_inference)
    return (
        "For this image, the teacher’s soft label gives all classes but the top one a total "
        f"probability of {format_number(teacher_mass)}. Deployed at T = 1, the student "
        f"{student_name} gives them {format_number(student_mass) if student_mass else 'exactly 0'}."
    )


def _build_class_axis(
    class_indices: Sequence[int], class_names: Sequence[str], show_labels: bool
) -> Spec:
    """Return a vertical axis with a row for each class, the first at the top."""
    return build_axis(
        "",
        range=[len(class_indices) - 0.5, -0.5],
        showgrid=False,
        tickvals=list(range(len(class_indices))),
        ticktext=[escape_label(class_names[i]) for i in class_indices],
        showticklabels=show_labels,
    )


def _format_probabilities(probabilities: Tensor) -> list[str]:
    """Return a label for each value of one float32 softmax vector.

    A value near 1 is written as 1 minus the others, since it is exactly 1 only if they are all 0.
    """
    remainder = _sum_non_top_probabilities(probabilities)

    def format_value(value: float) -> str:
        if value < 0.999:
            return format_number(value) if value else "<b>exactly 0</b>"
        return f"1 − {format_number(remainder)}" if remainder else "<b>exactly 1</b>"

    return list(map(format_value, probabilities.tolist()))


def _sum_non_top_probabilities(probabilities: Tensor) -> float:
    return float(probabilities.double().sort().values[:-1].sum())
