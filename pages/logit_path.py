"""The logits along the line from x to x′, and the decision regions on a plane through it."""

from dataclasses import replace

import streamlit as st

from cw_core import size_policy
from cw_core.engine.result import Result
from cw_core.experiments.decision_map import compute_decision_map
from cw_core.experiments.logit_path import logit_path
from cw_core.experiments.targets import get_source_and_target
from cw_core.report.formatting import describe_result
from cw_core.report.views.logit_path.decision_map import describe_decision_map, plot_decision_map
from cw_core.report.views.logit_path.path import build_path_animation, describe_logit_path
from pages.controls import AttackSettings, confirm_run
from pages.controls.views import SEGMENTED_CONTROL_KWARGS
from pages.jobs import run_job
from pages.rendering import render_chart, render_text
from pages.shell.attacks import run_attack
from pages.shell.layout import run_page
from pages.shell.reports import render_chart_with_scrubber, render_next_steps

PLANE_LABELS = {
    "line": "Logits along δ",
    "random": "Decision regions",
    "attack": "Decision regions of two attacks",
}


def render_page(settings: AttackSettings) -> None:
    with st.container(key="view-tabs", width="content"):
        plane = settings.params.render_choice(
            st.segmented_control, "View", "plane", PLANE_LABELS, **SEGMENTED_CONTROL_KWARGS
        )
    result = run_attack(settings)
    if not result.success or not result.delta.any():
        render_text(describe_result(result, settings.classes))
    render_next_steps(settings, [result])
    if result.delta.any() and plane == "line":
        render_logit_path(settings, result)
    elif result.delta.any():
        render_decision_map(settings, result, plane)


def render_logit_path(settings: AttackSettings, result: Result) -> None:
    path = run_job("Computing the logits", logit_path, settings.model, result)
    render_text(summary := describe_logit_path(path, settings.classes))
    figure, frames = build_path_animation(path, settings.classes, "logit-path")
    start_index = path.alphas.tolist().index(1)
    render_chart_with_scrubber(figure, "logit-path", frames, "Drag α", start_index, summary)
    render_text(
        "Each point is the image x + α·δ, clipped to the valid range. Grey lines are the other "
        "classes. Pearson’s r is 1 for a straight line, and the paper reports r above 0.9.",
        "note",
    )


def render_decision_map(settings: AttackSettings, result: Result, plane: str) -> None:
    resolution = size_policy.DECISION_MAP_RESOLUTION.select(result.original.shape)
    if not confirm_run(settings, "the decision map", resolution**2 / 2.5):
        return
    second_result = None
    if plane == "attack":
        used_classes = get_source_and_target(result)
        ranked_classes = settings.logits[0].argsort(descending=True).tolist()
        other_classes = [index for index in ranked_classes if index not in used_classes]
        if not other_classes:
            return render_text("This network has no third class to attack.")
        second_result = run_attack(replace(settings, target=other_classes[0]))
    decision_map = run_job(
        "Computing the decision regions",
        compute_decision_map,
        settings.model,
        result,
        second_result,
    )
    render_text(summary := describe_decision_map(decision_map, settings.classes))
    render_chart(plot_decision_map(decision_map, settings.classes), "decision-map", summary)
    render_text(
        "Each coloured region is one prediction of the network, on a plane of images through x.",
        "note",
    )


run_page("logit_path", render_page, ("plane",))
