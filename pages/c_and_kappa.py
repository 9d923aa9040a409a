"""Success rate and distance against c, and distance against κ."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import streamlit as st

from cw_core import attack
from cw_core.attacks.fixed_c import estimate_fixed_c_steps
from cw_core.experiments import scales
from cw_core.experiments.logit_path import logit_path
from cw_core.experiments.sweeps import build_short_search_config, build_sweep_grid
from cw_core.experiments.trials import Trial
from cw_core.report.formatting import describe_result
from cw_core.report.trial_report import ReportContext
from cw_core.report.views.c_and_kappa.loss_terms import LossDecomposition
from cw_core.report.views.c_and_kappa.sweeps import CSweepReport, KappaSweepReport
from pages.controls import (
    AttackSettings,
    ImageSet,
    View,
    confirm_run,
    query_params,
    select_images,
    select_view,
)
from pages.jobs import run_job
from pages.rendering import render_text
from pages.shell.attacks import run_attack
from pages.shell.layout import run_page
from pages.shell.reports import render_chart_with_scrubber, render_next_steps, run_experiment

VIEWS = {
    "kappa": View("Sweep of the margin κ", supports_many_images=True),
    "c": View("Sweep of the constant c", supports_many_images=True),
    "why": View("Why c matters", ignored_controls=("norm",), inline_sliders=("c",)),
}


def render_page(settings: AttackSettings) -> None:
    with st.container(horizontal=True, horizontal_alignment="distribute"):
        view = select_view(settings)
        images = select_images(settings) if VIEWS[view].supports_many_images else None
    if images is None:
        return render_loss_decomposition(settings)
    return (render_c_sweep if view == "c" else render_kappa_sweep)(settings, images)


def render_kappa_sweep(settings: AttackSettings, images: ImageSet) -> None:
    values = scales.list_kappa_sweep_values(settings.loaded_model.logit_scale)
    step_count = settings.typical_step_count
    if settings.c:
        step_count = estimate_fixed_c_steps(settings.norm, settings.image)
    if confirm_run(
        replace(settings, kappa=0), "the sweep of κ", step_count * len(values), len(images)
    ):
        grid = build_sweep_grid(settings.model, "kappa", values, norm=settings.norm, c=settings.c)
        build_report = partial(KappaSweepReport, kappa=settings.kappa, c=settings.c)
        set_kappa = make_param_setter("kappa", values)
        run_experiment(settings, "kappa-sweep", grid, images, build_report, set_kappa)


def render_c_sweep(settings: AttackSettings, images: ImageSet) -> None:
    values = scales.list_c_sweep_values(settings.loaded_model.logit_scale)

    def build_report(trials: list[Trial[float]], context: ReportContext) -> CSweepReport:
        binary_search_trials = None
        if settings.norm == "l2" and len(images) == 1 and len(trials) == len(values):
            solver = build_short_search_config(settings.image, values[0])
            kwargs = settings.attack_kwargs | {"c": None, "solver": solver}
            result = run_job("Searching for c", attack, settings.model, settings.image, **kwargs)
            binary_search_trials = result.trace[0].c_trials
        return CSweepReport(trials, context, settings.kappa, settings.c, binary_search_trials)

    step_count = estimate_fixed_c_steps(settings.norm, settings.image) * (len(values) + 4)
    if confirm_run(replace(settings, c=None), "the sweep of c", step_count, len(images)):
        grid = build_sweep_grid(
            settings.model, "c", values, norm=settings.norm, kappa=settings.kappa
        )
        set_c = make_param_setter("c", values)
        run_experiment(settings, "c-sweep", grid, images, build_report, set_c)


def render_loss_decomposition(settings: AttackSettings) -> None:
    result = run_attack(replace(settings, c=None))
    if not result.success or not result.delta.any():
        render_text(describe_result(result, settings.classes))
        return render_next_steps(settings, [result])
    scale = settings.loaded_model.logit_scale
    values = sorted({*scales.build_log_range(0.001 / scale, 100 / scale), settings.c or 1 / scale})
    path = run_job("Computing the loss", logit_path, settings.model, result)
    decomposition = LossDecomposition(path, values)
    render_text(summary := decomposition.describe())
    figure, frames = decomposition.build_animation(settings.classes, "balance")
    start_index = values.index(settings.c) if settings.c else decomposition.initial_frame_index
    set_c = make_param_setter("c", values)
    render_chart_with_scrubber(
        figure, "balance", frames, "Drag c", start_index, summary, lambda i: set_c(values[i])
    )
    render_text(
        "The attack minimises the loss ‖δ‖² + c·f, where the objective f is the margin that is "
        "still missing. The chart follows only the line from x to x′. Gradient descent can leave "
        "that line, and can need a larger c.",
        "note",
    )
    if settings.c:
        result = run_attack(settings)
        render_text(
            f"Gradient descent also ran at c = {settings.c:g}. "
            f"{describe_result(result, settings.classes)}",
            "notice",
        )
    return render_next_steps(settings, [result])


def make_param_setter(name: str, values: Sequence[float]) -> Callable[[float], None]:
    """Return a callback that sets query parameter `name` to its argument, if that is in `values`.

    It also resets the solver, so that every page then shows the selected point's attack.
    """

    def set_param(value: float) -> None:
        if value in values:
            query_params.update_params(**{name: f"{value:g}"}, solver=None)

    return set_param


run_page("c_and_kappa", render_page, views=VIEWS)
