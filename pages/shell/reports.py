"""Run an experiment and render its report."""

from collections.abc import Callable, Sequence
from typing import Any

import streamlit as st

from cw_core.engine.result import Result
from cw_core.experiments.trials import ExperimentGrid, Trial, group_results
from cw_core.report.plotting.chart import Figure
from cw_core.report.plotting.frames import Frame, apply_trace_updates
from cw_core.report.trial_report import ReportContext, TrialReport
from pages.controls import AttackSettings, ImageSet
from pages.controls.query_params import get_shared_params
from pages.jobs import render_incrementally
from pages.rendering import render_chart, render_csv_button, render_table, render_text
from pages.shell.registry import PAGES_BY_NAME
from pages.viewer import ImageViewer

# The labels of the links shown after a failed attack, by page name.
NEXT_STEP_LINKS = {
    "defences": "See how a defence masks its gradient",
    "transfer": "Transfer an attack from another network",
}


def run_experiment[Setting](
    settings: AttackSettings,
    name: str,
    grid: ExperimentGrid[Setting],
    images: ImageSet,
    build_report: Callable[[list[Trial[Setting]], ReportContext], TrialReport[Setting]],
    on_click: Callable[[Any], None] | None = None,
) -> None:
    """Run each attack of `grid` on `images`, and update the report as the attacks finish.

    Args:
        settings: the sidebar's values.
        name: the key of the report's chart, and the name of its CSV file.
        grid: an attack for each value of the experiment's setting.
        images: the inputs and their targets.
        build_report: builds the report from the trials that have finished so far.
        on_click: receives the x value of a clicked point in the final chart.
    """

    def render_results(results: list[Result], key_suffix: str) -> None:
        is_final = not key_suffix
        trials = group_results(grid, results)
        description = images.description
        if (finished_image_count := len(trials[0])) != len(images):
            description = f"the first {finished_image_count} images so far"
        context = ReportContext(
            settings.loaded_model.card.name, settings.classes, description, settings.target_name
        )
        report = build_report(trials, context)
        summary = f"So far, {len(trials)} of {len(grid)} attacks have finished."
        if len(trials) == len(grid):
            summary = report.build_summary()
        render_report(report, summary, name + key_suffix, on_click if is_final else None)
        if is_final:
            render_next_steps(settings, report.results)

    render_incrementally(images.build_jobs(*grid.values()), render_results)


def render_report(
    report: TrialReport[Any], summary: str, key: str, on_click: Callable[[Any], None] | None = None
) -> None:
    """Render `summary`, and the charts, table and CSV button of `report`.

    `key` is the first chart's widget key, and `on_click` receives the x value of a point in it.
    """
    if report.is_trivial:
        render_text(report.build_summary())
        return
    render_text(summary + (" Click a point to select its value." if on_click else ""))

    def handle_selection() -> None:
        for point in st.session_state[key].selection.points:
            if on_click:
                on_click(point["x"])

    selection: dict[str, Any] = (
        {"on_select": handle_selection, "selection_mode": "points"} if on_click else {}
    )
    for index, figure in enumerate(report.build_figures()):
        if index == 0:
            render_chart(figure, key, summary, is_wide=True, **selection)
        else:
            render_chart(figure, f"{key}-images", "x′ and δ of each attack", is_wide=True)
    if rows := report.build_table():
        render_table(rows)
    for note in report.build_notes():
        render_text(note, "note")
    render_csv_button(report.build_csv_rows(), key)


def render_linked_chart(
    figure: Figure, name: str, initial_frame: Frame, alt: str, is_wide: bool = True
) -> None:
    """Render a chart that a viewer animates, through each frame's `trace_updates[name]`."""
    figure = apply_trace_updates(figure, initial_frame.trace_updates[name])
    render_chart(figure, name, alt, is_wide, is_linked=True)


def render_chart_with_scrubber(
    figure: Figure,
    name: str,
    frames: Sequence[Frame],
    label: str,
    start_index: int,
    alt: str,
    on_scrub: Callable[[int], object] | None = None,
) -> None:
    """Render a chart, and beside it a viewer whose slider animates both.

    Args:
        figure: the chart before any trace updates.
        name: the key of both the chart and the viewer.
        frames: one for each position of the slider.
        label: the slider's label.
        start_index: the index of the frame to show first.
        alt: the chart's description for screen readers.
        on_scrub: receives the index of the frame at which the slider is released.
    """
    chart_column, viewer_column = st.columns([5, 2], vertical_alignment="center")
    with chart_column:
        render_linked_chart(figure, name, frames[start_index], alt, is_wide=False)
    with viewer_column:
        ImageViewer(name, on_scrub=on_scrub).show_scrubber(frames, label, start_index)


def render_next_steps(settings: AttackSettings, results: Sequence[Result]) -> None:
    """Show any gradient masking that the attacks detected and, if one failed, links to follow."""
    obstacles = [obstacle for result in results for obstacle in result.obstacles]
    for obstacle in dict.fromkeys(obstacles):
        render_text(str(obstacle), "notice")
    if all(result.success.all() for result in results):
        return
    with st.container(horizontal=True, vertical_alignment="center", gap="small"):
        st.caption("A failed attack does not show that a network is robust.", width="content")
        for page_name, label in NEXT_STEP_LINKS.items():
            if page_name != settings.params.page_name:
                st.page_link(
                    PAGES_BY_NAME[page_name].file,
                    label=label,
                    icon=":material/arrow_forward:",
                    query_params=get_shared_params(),
                )
