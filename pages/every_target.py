"""Targeted attacks from one image to every class, and from every class to every other."""

from dataclasses import replace
from functools import partial

import streamlit as st

from cw_core import size_policy
from cw_core.engine.result import Result
from cw_core.evaluation.cases import has_few_classes
from cw_core.experiments.every_target import (
    build_row_job,
    build_target_grid,
    select_grid_classes,
    split_row,
)
from cw_core.report.export import BatchPosition
from cw_core.report.trial_report import ReportContext
from cw_core.report.views.every_target import TargetsReport, describe_target_grid, plot_target_grid
from pages.controls import AttackSettings, confirm_run, query_params, select_images
from pages.controls.image_input import BLANK_IMAGE_VALUES, load_image
from pages.jobs import render_incrementally, run_job
from pages.rendering import render_chart, render_text
from pages.shell.attacks import store_selected_result
from pages.shell.layout import run_page
from pages.shell.reports import render_next_steps, render_report, run_experiment

_OPENED_CELL_KEY = "opened_cell"


def render_page(settings: AttackSettings) -> None:
    if params := st.session_state.pop(_OPENED_CELL_KEY, None):
        query_params.navigate_to_page("attack", params | dict.fromkeys(("c", "solver", "region")))
        return
    images = select_images(settings)
    grid = build_target_grid(settings.model, len(settings.classes), settings.norm, settings.kappa)
    if confirm_run(settings, "every target", settings.typical_step_count * len(grid), len(images)):
        is_batched = size_policy.BATCHING_SAVES_TIME.select(settings.image.shape)
        if len(images) == 1 and is_batched and has_few_classes(len(settings.classes)):
            render_row_report(settings, images.description)
        else:
            run_experiment(settings, "every-target", grid, images, TargetsReport)
    render_source_target_grid(settings)


def render_row_report(settings: AttackSettings, image_description: str) -> None:
    """Attack the selected image in one batch. The grid shares that job if it has the image."""
    targets = list(range(len(settings.classes)))
    job = build_row_job(settings.model, settings.image, targets, settings.norm, settings.kappa)
    trials = split_row(run_job("Attacking", job.func, *job.args))
    context = ReportContext(settings.loaded_model.card.name, settings.classes, image_description)
    report = TargetsReport(trials, context)
    render_report(report, report.build_summary(), "every-target")
    render_next_steps(settings, report.results)


def render_source_target_grid(settings: AttackSettings) -> None:
    """Render a row for each source image and a column for each target. A click opens a cell."""
    st.subheader("From every class to every other", anchor=False)
    loaded_model = settings.loaded_model
    image_names = [*map(str, loaded_model.gallery), *BLANK_IMAGE_VALUES]
    targets = select_grid_classes(loaded_model.samples.labels, len(settings.classes))
    cell_count = len(image_names) * len(targets)
    grid_settings = replace(settings, image_name="")
    if not confirm_run(grid_settings, "the grid", settings.typical_step_count, cell_count):
        return
    row_labels = [loaded_model.get_class_name(name) for name in image_names]

    def open_selected_cell(rows: list[Result], chart_key: str) -> None:
        if not (points := st.session_state[chart_key].selection.points):
            return
        row, column = divmod(points[0]["point_index"], len(targets))
        image = load_image(image_names[row], loaded_model)
        cell_settings = replace(settings, image=image, target=targets[column])
        batch = BatchPosition("targets", targets, column)
        store_selected_result(cell_settings, rows[row][column], batch)
        params = {"image": image_names[row], "target": str(targets[column])}
        st.session_state[_OPENED_CELL_KEY] = params

    def render_rows(rows: list[Result], key_suffix: str) -> None:
        summary = describe_target_grid(rows)
        render_text(f"{summary} Select an image to open its attack.")
        figure = plot_target_grid(rows, row_labels[: len(rows)], settings.classes)
        key, alt = f"grid{key_suffix}", f"A grid of source images by target classes. {summary}"
        on_select = partial(open_selected_cell, rows, key)
        render_chart(figure, key, alt, is_wide=True, on_select=on_select, selection_mode="points")

    jobs = [
        build_row_job(
            settings.model, load_image(name, loaded_model), targets, settings.norm, settings.kappa
        )
        for name in image_names
    ]
    render_incrementally(jobs, render_rows)


run_page("every_target", render_page, ("images",))
