"""The Attack page, and the entry point: streamlit run app.py"""

import streamlit as st

from cw_core.engine.result import Result
from cw_core.models.registry import find_cards
from cw_core.report.views.attack.descent import DESCENT_CHART_NAME, plot_descent
from cw_core.report.views.attack.fixed_c import describe_fixed_c
from cw_core.report.views.attack.formula import format_objective_latex
from cw_core.report.views.attack.result import describe_misclassification, describe_solver_run
from pages.attack.downloads import render_download_button
from pages.attack.pinning import (
    render_difference_summary,
    render_difference_table,
    render_pin_button,
    render_pinned_attack,
)
from pages.attack.viewer import render_attack, render_descent
from pages.controls import AttackSettings, View
from pages.controls.examples import render_example_links
from pages.rendering import render_chart, render_text
from pages.shell.attacks import get_source_batch
from pages.shell.layout import run_page
from pages.shell.reports import render_next_steps


def render_page(settings: AttackSettings) -> None:
    summary_container = st.container(key="settled-differences")
    with st.container(key="shared-scale"):  # frame_view.js draws its viewers on one colour scale
        current_container = st.container()
        with st.container():
            render_pinned_attack()
    with current_container:
        if not (results := render_attack(settings)):
            return
    result, auto_c_result = results
    with summary_container:
        render_difference_summary(settings, result)
    with st.container(key="settled-notices"):
        render_notices(settings, result, auto_c_result)
    with st.container(horizontal=True, vertical_alignment="center", gap="xsmall", key="actions"):
        render_example_links(find_cards()[0])
        render_pin_button(settings, result)
        render_download_button(settings, result)
    with st.container(key="settled-table"):
        render_difference_table(settings, result)
    if result.trace[0].steps:
        with st.container(key="settled-optimisation"):
            render_optimisation(settings, result)


def render_notices(settings: AttackSettings, result: Result, auto_c_result: Result) -> None:
    if settings.c is not None:
        render_text(describe_fixed_c(result, auto_c_result, settings.c), "notice")
    render_next_steps(settings, [result])
    if notice := describe_misclassification(result, settings.label, settings.classes):
        render_text(notice, "notice")


def render_optimisation(settings: AttackSettings, result: Result) -> None:
    st.subheader("How the attack found x′", anchor=False)
    is_from_batch = get_source_batch(settings) is not None
    render_text(describe_solver_run(result, is_from_batch=is_from_batch), "note")
    player_column, chart_column = st.columns(2)
    with player_column:
        render_descent(result)
    with chart_column:
        alt = "The optimisation, step by step"
        render_chart(plot_descent(result), DESCENT_CHART_NAME, alt, is_linked=True)
    render_text("This is the objective, evaluated at x′. Z is the vector of logits.", "note")
    for line in format_objective_latex(result):
        st.latex(line)


run_page("attack", render_page, views={"": View("", inline_sliders=("kappa", "c"))})
