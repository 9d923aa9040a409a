"""The paper's objectives, box constraints, optimisers and L∞ penalty, and their alternatives."""

from dataclasses import replace

import streamlit as st

from cw_core.experiments import design_choices
from cw_core.experiments.targets import select_ranked_class
from cw_core.report.formatting import describe_result
from cw_core.report.views.design_choices import (
    OptimisersReport,
    PenaltiesReport,
    VariantsReport,
    describe_objectives,
    describe_zero_gradients,
    plot_objectives,
)
from pages.controls import AttackSettings, View, confirm_run, select_images, select_view
from pages.controls.views import build_single_image_set
from pages.jobs import run_job
from pages.rendering import render_chart, render_text
from pages.shell.attacks import run_attack
from pages.shell.layout import run_page
from pages.shell.reports import render_next_steps, run_experiment

VIEWS = {
    "objectives": View("Seven objectives"),
    "table": View("Objectives and box constraints", supports_many_images=True),
    "optimisers": View("Optimisers", supports_many_images=True),
    "linf": View("The L∞ penalty"),
}


def render_page(settings: AttackSettings) -> None:
    view = select_view(settings)
    if settings.target is None:
        render_text("These experiments need a target, so they use the runner-up class.", "notice")
        runner_up = select_ranked_class("runner-up", settings.logits)
        settings = replace(settings, target=runner_up, target_name="runner-up")
    renderers = {
        "objectives": render_objectives,
        "table": render_variants,
        "optimisers": render_optimisers,
        "linf": render_penalties,
    }
    renderers[view](settings)


def render_objectives(settings: AttackSettings) -> None:
    result = run_attack(settings)
    if not result.success or not result.delta.any():
        render_text(describe_result(result, settings.classes))
    render_next_steps(settings, [result])
    if result.delta.any():
        curves = run_job(
            "Computing the objectives",
            design_choices.compute_objective_curves,
            settings.model,
            result,
        )
        render_text(summary := describe_objectives(curves))
        render_chart(plot_objectives(curves), "objectives", summary, is_wide=True)
        render_text(
            f"{describe_zero_gradients(curves)}"
            "Z is the logits and F the probabilities. m(V) is the largest entry of V for another "
            "class, minus the target’s, and (v)⁺ is max(v, 0). f1 and f5 correct misprints in the "
            "paper.",
            "note",
        )


def render_variants(settings: AttackSettings) -> None:
    config = design_choices.build_lecture_config(settings.image)
    images = select_images(settings)
    grid = design_choices.build_variant_grid(settings.model, config)
    run_name = f"all {len(grid)} combinations"
    step_count = 0.5 * len(grid) * config.searches * config.steps
    if confirm_run(settings, run_name, step_count, len(images), always_confirm=True):
        run_experiment(settings, "variants", grid, images, VariantsReport)
    render_text(
        "A box constraint keeps every pixel value in [0, 1]. The paper compares three: a change "
        "of variables through tanh, clipping inside f, and projection after each step. To run "
        f"live, its solver tries {config.searches} values of c, for {config.steps} steps each.",
        "note",
    )


def render_optimisers(settings: AttackSettings) -> None:
    images, config = select_images(settings), design_choices.build_lecture_config(settings.image)
    if confirm_run(settings, "the optimisers", 40 * config.steps, len(images), always_confirm=True):
        grid = design_choices.build_optimiser_grid(settings.model, config)
        run_experiment(settings, "optimisers", grid, images, OptimisersReport)
    render_text(
        "Gradient descent steps along the gradient. Momentum averages past gradients, and Adam "
        "also scales each pixel’s step by their magnitude.",
        "note",
    )


def render_penalties(settings: AttackSettings) -> None:
    c = 0.3 / settings.loaded_model.logit_scale
    step_count = 7 * design_choices.build_lecture_config(settings.image).steps
    if confirm_run(settings, "both penalties", step_count, always_confirm=True):
        grid = design_choices.build_linf_penalty_grid(settings.model, c)
        images = build_single_image_set(settings)
        run_experiment(settings, "linf-penalties", grid, images, PenaltiesReport)
    st.latex(
        r"c \cdot f + \|\delta\|_\infty \qquad \text{or} \qquad "
        r"c \cdot f + \sum_i (|\delta_i| - \tau)^+"
    )
    render_text(
        "The first loss penalises only the largest value of δ. The second, which is the paper’s, "
        f"penalises every value above a threshold τ, and then lowers τ. Both run at c = {c:g}.",
        "note",
    )


run_page("design_choices", render_page, views=VIEWS)
