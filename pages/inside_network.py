"""How δ, and random noise of the same norm, change the activations of each layer."""

from dataclasses import replace
from functools import partial

import streamlit as st

from cw_core.experiments.inside_network.propagation import measure_propagation
from cw_core.models.counterparts import find_training_pair
from cw_core.models.registry import find_cards
from cw_core.report.formatting import describe_result
from cw_core.report.plotting.frames import apply_trace_updates
from cw_core.report.views.adversarial_training import describe_norm_mismatch
from cw_core.report.views.inside_network import depth
from cw_core.report.views.inside_network.depth import NamedPropagation
from cw_core.report.views.inside_network.layer import (
    build_layer_frames,
    describe_layer,
    select_default_layer,
)
from pages.controls import AttackSettings
from pages.controls.query_params import make_number_parser, update_params
from pages.jobs import run_job
from pages.jobs.models import is_loadable, load_shared_model
from pages.rendering import render_chart, render_text
from pages.shell.attacks import run_attack
from pages.shell.layout import run_page
from pages.shell.reports import render_next_steps
from pages.viewer import ImageViewer

CHART_NAME = "depth"


def render_page(settings: AttackSettings) -> None:
    with st.container():
        result = run_attack(settings)
        if not result.success or not result.delta.any():
            render_text(describe_result(result, settings.classes))
        render_next_steps(settings, [result])
        if not result.delta.any():
            return
        selected = follow_attack(settings)
        counterpart = follow_attack_on_counterpart(settings, selected)
    render_layers(settings, selected, counterpart)


def follow_attack(settings: AttackSettings) -> NamedPropagation:
    result = run_attack(settings)
    propagation = run_job("Recording the activations", measure_propagation, settings.model, result)
    return NamedPropagation(settings.loaded_model.card.name, propagation)


def follow_attack_on_counterpart(
    settings: AttackSettings, selected: NamedPropagation
) -> NamedPropagation | None:
    """Follow the same attack through the other model of a training pair, if its layers match."""
    card = settings.loaded_model.card
    if not (pair := find_training_pair(card, find_cards()[0])):
        return None
    other_card = pair.standard if card.name == pair.robust.name else pair.robust
    if other_card.architecture != card.architecture or not is_loadable(other_card):
        return None
    counterpart = follow_attack(replace(settings, loaded_model=load_shared_model(other_card)))
    return counterpart if counterpart.propagation.layers == selected.propagation.layers else None


def select_clicked_layer() -> None:
    for point in st.session_state[CHART_NAME].selection.points:
        update_params(layer=str(max(1, round(point["x"]))))  # 0 is the input


def render_layers(
    settings: AttackSettings, selected: NamedPropagation, counterpart: NamedPropagation | None
) -> None:
    propagation = selected.propagation
    render_text(summary := depth.describe_propagation(propagation))
    chart_column, viewer_column = st.columns(2)
    with viewer_column:
        labels = depth.list_layer_labels(propagation.layers)
        options = {str(number): f"Layer {label}" for number, label in enumerate(labels, 1)}
        widget = partial(st.selectbox, label_visibility="collapsed")
        default = str(select_default_layer(propagation) + 1)
        layer_index = (
            int(settings.params.render_choice(widget, "Layer", "layer", options, default)) - 1
        )
        response = propagation.responses[layer_index]

        figure, updates = depth.build_depth_animation(propagation, layer_index, counterpart)
        frames = build_layer_frames(propagation, layer_index, settings.classes)
        frames = [
            replace(frame, trace_updates={CHART_NAME: update})
            for frame, update in zip(frames, updates, strict=True)
        ]
        last_index = len(frames) - 1
        alpha = settings.params.read_value("alpha", make_number_parser(0, 1), 1.0)
        start_index = round(alpha * last_index)
        viewer = ImageViewer(
            "feature-maps" if response.has_maps else "units",
            on_scrub=lambda index: update_params(alpha=f"{index / last_index:g}"),
        )
        viewer.show_scrubber(frames, "Drag α from x to x′", start_index)
    with chart_column:
        figure = apply_trace_updates(figure, updates[start_index])
        selection = {"on_select": select_clicked_layer, "selection_mode": "points"}
        render_chart(figure, CHART_NAME, summary, False, True, **selection)

    # In a row of their own, the notes do not separate the chart from the slider on a phone.
    chart_notes_column, viewer_notes_column = st.columns(2)
    with viewer_notes_column:
        render_text(describe_layer(response), "note")
    with chart_notes_column:
        if counterpart:
            mismatch = describe_norm_mismatch(
                find_cards()[0][counterpart.model_name], settings.norm
            )
            comparison = depth.describe_counterpart(selected, counterpart)
            render_text(f"{comparison} {mismatch or ''}".strip(), "note")
        render_text(
            "Click a point to open its layer. The relative change of activations a is "
            "‖a(x + α·δ) − a(x)‖₂ / ‖a(x)‖₂. "
            + depth.describe_noise_prediction(propagation, settings.classes),
            "note",
        )
    for sentence in depth.describe_limitations(propagation):
        render_text(sentence, "notice")


run_page("inside_network", render_page, ("layer", "alpha"))
