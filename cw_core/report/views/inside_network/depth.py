"""The relative change of the activations against depth, under δ and under random noise."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cw_core.display import colours
from cw_core.display.quantities import format_count, format_percent
from cw_core.experiments.inside_network.propagation import Propagation
from cw_core.experiments.inside_network.recording import Layer
from cw_core.report.formatting import format_class
from cw_core.report.plotting.chart import Chart, Figure, build_axis, escape_label
from cw_core.report.plotting.frames import TraceUpdates

MIN_NOTABLE_RATIO = 1.5  # two relative changes within this factor are described as similar
MAX_TICK_COUNT = 6


class NamedPropagation(NamedTuple):
    model_name: str
    propagation: Propagation


def list_layer_labels(layers: Sequence[Layer]) -> list[str]:
    """Return labels such as "5: BasicBlock (layer1.0)". The layers are numbered from 1."""

    def format_layer(layer: Layer) -> str:
        path = re.sub(r"^(\d+(\.|$))+", "", layer.path)  # indices into outer Sequential modules
        return f"{layer.kind} ({path})" if path else layer.kind

    return [f"{number}: {format_layer(layer)}" for number, layer in enumerate(layers, 1)]


def format_change(change: float | Tensor) -> str:
    """Format a relative change as a percentage, with no decimal from 10%."""
    if math.isnan(change := float(change)):
        return "undefined"
    return f"{change:,.0%}" if change >= 0.1 else format_percent(change)


def _format_factor(factor: float) -> str:
    return f"{factor:,.0f}" if factor >= 10 else f"{factor:.2g}"


def describe_propagation(propagation: Propagation) -> str:
    """State whether the network amplifies δ from the input to the logits, and whether noise."""
    first, last = propagation.changes[-1, [0, -1]].tolist()
    noise = float(propagation.noise_changes[-1, -1])
    if math.isnan(last):
        return "The logits of x are all 0, so their relative change is undefined."
    is_stronger = last > MIN_NOTABLE_RATIO * noise
    if not last:
        verdict = "δ does not reach the logits"
    elif noise > MIN_NOTABLE_RATIO * last:
        verdict = "Here random noise has a larger effect than δ"
    elif not is_stronger:
        verdict = "Here δ and random noise have a similar effect"
    elif last > MIN_NOTABLE_RATIO * first:
        verdict = "The network amplifies δ, but not random noise"
        if noise > MIN_NOTABLE_RATIO * first:
            verdict = "The network amplifies δ more than it amplifies random noise"
    elif math.isnan(first):
        verdict = "δ has a larger effect than random noise"
    else:
        degree = "hardly amplifies" if last > first else "does not amplify"
        verdict = f"Here the network {degree} δ, but δ has a larger effect than random noise"
    input_clause = "" if math.isnan(first) else f"the input by {format_change(first)} and "
    return (
        f"{verdict}. δ changes {input_clause}the logits by {format_change(last)}. Noise of the "
        f"same L2 norm changes the logits by {format_change(noise)}."
    )


def describe_noise_prediction(propagation: Propagation, class_names: Sequence[str]) -> str:
    original, noisy = int(propagation.logits[0].argmax()), int(propagation.noise_logits.argmax())
    verb = "leaves the prediction at" if noisy == original else "changes the prediction to"
    return f"The noise is one Gaussian sample, and it {verb} {format_class(class_names, noisy)}."


def describe_counterpart(selected: NamedPropagation, counterpart: NamedPropagation) -> str:
    """Compare how much each of two models amplifies the δ of its own attack."""
    name, propagation = counterpart
    if not propagation.result.delta.any():
        return f"The attack on {name} leaves this image unchanged, so it has no curve."
    first, last = propagation.changes[-1, [0, -1]].tolist()
    factor, selected_factor = (
        float(each.changes[-1, -1] / each.changes[-1, 0])
        for each in (propagation, selected.propagation)
    )
    opening = f"The dashed curve is the same attack on {name}"
    if not propagation.result.success:
        opening += ", where it failed"
    if not math.isfinite(factor * selected_factor):
        return f"{opening}. That δ changes the logits by {format_change(last)}."
    return (
        f"{opening}. That δ changes the input by {format_change(first)} and the logits by "
        f"{format_change(last)}: a factor of {_format_factor(factor)}, against "
        f"{_format_factor(selected_factor)} on {selected.model_name}."
    )


def describe_limitations(propagation: Propagation) -> list[str]:
    """Return a sentence for each reason that layers or points are missing from the chart."""
    sentences = []
    if not propagation.uses_hooks:
        remedy = "The chart shows its convolutions and linear maps."
        sentences.append(
            "This model has no hidden modules that take forward hooks, as in a TorchScript, "
            "exported or compiled model. "
            + (remedy if len(propagation.responses) > 1 else "The chart shows only its logits.")
        )
    if count := propagation.omitted_layer_count:
        sentences.append(
            f"The chart omits {format_count(count, 'layer')} whose output is absent or has another "
            "shape for some of these images."
        )
    if propagation.changes.isnan().any():
        sentences.append(
            "Where the input or an activation is all 0 for x, its relative change is undefined, "
            "and the curves have a gap."
        )
    return sentences


def build_depth_animation(
    propagation: Propagation, layer_index: int, counterpart: NamedPropagation | None = None
) -> tuple[Figure, list[TraceUpdates]]:
    """Return the chart of relative change against depth, and its updates for each α.

    Args:
        layer_index: the index into `propagation.layers` of the layer to mark.
        counterpart: another model with the same layers, under its own attack.
    """
    curves = [
        ("δ", propagation.changes, colours.TARGET, "solid"),
        ("random noise", propagation.noise_changes, colours.NEUTRAL, "solid"),
    ]
    if counterpart and counterpart.propagation.result.delta.any():
        name = f"δ against {escape_label(counterpart.model_name)}"
        curves.append((name, counterpart.propagation.changes, colours.SUCCESS, "dash"))
    layer_count = len(propagation.layers)
    stride = math.ceil(layer_count / MAX_TICK_COUNT)
    numbers = list(range(stride, layer_count - stride + 1, stride))
    y_limit = max(float(changes.nan_to_num().max()) for _, changes, *_ in curves) or 1
    chart = Chart(400, top=12, clickmode="event+select", hovermode="closest")
    panel = chart.add_panel(
        build_axis(
            "layer",
            tickvals=[0, *numbers, layer_count],
            ticktext=["input", *map(str, numbers), "logits"],
            tickangle=0,
            range=[-0.05 * layer_count, 1.05 * layer_count],
        ),
        build_axis(
            "relative change of the activations",
            tickformat=".0%" if y_limit > 0.05 else ".1%",
            range=[-0.03 * y_limit, 1.05 * y_limit],
        ),
    )
    panel.add_line(
        [layer_index + 1] * 2, [-y_limit, 2 * y_limit], colours.CURSOR, 8, hoverinfo="skip"
    )
    chart.layout["margin"]["l"] = 76  # room for the axis title beside a tick such as 250%
    labels = ["input", *(escape_label(text, 50) for text in list_layer_labels(propagation.layers))]
    changes_by_trace = {
        panel.add_line(
            list(range(layer_count + 1)), [], colour, 4, dash, mode="lines+markers", name=name,
            showlegend=True, marker={"size": 8}, unselected={"marker": {"opacity": 1}},
            text=labels, hovertemplate="%{text}: %{y:.1%}<extra></extra>",
        ): changes
        for name, changes, colour, dash in curves
    }  # fmt: skip
    return chart.build_figure(), [
        {trace: {"y": _round_values(changes[index])} for trace, changes in changes_by_trace.items()}
        for index in range(len(propagation.alphas))
    ]


def _round_values(values: Tensor) -> list[float | None]:
    """Return `values` as short JSON numbers, with None for NaN."""
    rounded = torch.round(values.double(), decimals=5).tolist()
    return [None if math.isnan(value) else value for value in rounded]
