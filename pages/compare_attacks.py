"""C&W beside the baselines of the selected norm: by distance, and by robust accuracy at any ε."""

from dataclasses import replace
from functools import partial

import streamlit as st

from cw_core import size_policy
from cw_core.display.quantities import LEVEL_COUNT, format_count, parse_fraction
from cw_core.engine.result import Result
from cw_core.errors import InputError
from cw_core.experiments.comparison import (
    COMPARED_BASELINES,
    build_comparison_grid,
    count_baseline_steps,
)
from cw_core.experiments.trials import group_results
from cw_core.report.views.compare_accuracy import AccuracyComparison
from cw_core.report.views.compare_attacks import ATTACK_DESCRIPTIONS, ComparisonReport
from pages.controls import AttackSettings, View, confirm_run, select_images, select_view
from pages.controls.query_params import update_params
from pages.controls.views import BATCH_SIZE, IMAGE_COUNTS, SEGMENTED_CONTROL_KWARGS
from pages.jobs import render_incrementally
from pages.rendering import render_chart, render_csv_button, render_table, render_text
from pages.shell.layout import run_page
from pages.shell.reports import render_linked_chart, render_next_steps, run_experiment
from pages.viewer import ImageViewer

VIEWS = {
    "distance": View("Smallest perturbation", supports_many_images=True),
    "accuracy": View("Robust accuracy at ε", ("image", "target", "kappa"), initial_norm="linf"),
}
CHART_NAME = "accuracy-curves"
CHART_DESCRIPTION = "Robust accuracy against ε, under each attack"


def render_page(settings: AttackSettings) -> None:
    controls = st.container(horizontal=True, gap="medium")
    with controls:
        view = select_view(settings)
    baselines = (spec for spec in COMPARED_BASELINES.values() if spec.norm == settings.norm)
    for reason in {spec.describe_unsupported_shape(settings.image.shape) for spec in baselines}:
        if reason:
            render_text(reason, "notice")
    step_count = settings.typical_step_count
    step_count += count_baseline_steps(settings.image.shape, settings.norm)
    if view == "distance":
        with controls:
            images = select_images(settings)
        is_targeted = settings.target is not None
        grid = build_comparison_grid(
            settings.model, settings.image.shape, is_targeted, settings.norm, settings.kappa
        )
        if confirm_run(settings, "the comparison", step_count, len(images)):
            run_experiment(settings, "comparison", grid, images, ComparisonReport)
    else:
        with controls:
            image_count = select_image_count(settings)
        run_accuracy_comparison(settings, image_count, step_count)
    render_text(ATTACK_DESCRIPTIONS[settings.norm], "note")


def select_image_count(settings: AttackSettings) -> int:
    counts = (min(count, len(settings.loaded_model.samples)) for count in IMAGE_COUNTS)
    options = {str(count): format_count(count, "image") for count in counts}
    return int(
        settings.params.render_choice(
            st.segmented_control, "Images", "count", options, **SEGMENTED_CONTROL_KWARGS
        )
    )


def run_accuracy_comparison(settings: AttackSettings, image_count: int, step_count: int) -> None:
    """Run each attack with no target on the first labelled samples, misclassified ones included."""
    model_name, samples = settings.loaded_model.card.name, settings.loaded_model.samples
    if not (batches := list(samples.iter_labelled_batches(image_count, BATCH_SIZE))):
        return render_text(f"Accuracy needs labelled samples, and {model_name} has none.", "notice")
    if not confirm_run(replace(settings, image_name=""), "the attacks", step_count, image_count):
        return None
    grid = build_comparison_grid(settings.model, settings.image.shape, False, settings.norm, 0.0)
    usual_texts = size_policy.USUAL_EPSILONS.select(settings.image.shape)[settings.norm]
    usual_epsilons = list(map(parse_fraction, usual_texts))
    results: list[Result] = []

    def render_partial_results(results_so_far: list[Result], key_suffix: str) -> None:
        results[:] = results_so_far
        if key_suffix:
            report = AccuracyComparison(group_results(grid, results))
            render_text(
                f"So far, {len(report.attack_names)} of {len(grid)} attacks have finished on "
                f"{format_count(report.image_count, 'image')}."
            )
            figure = report.plot_curves(report.list_epsilons(usual_epsilons[-1])[-1])
            render_chart(figure, CHART_NAME + key_suffix, CHART_DESCRIPTION)

    jobs = [
        partial(run_attack, images, None, labels=labels)
        for images, labels in batches
        for run_attack in grid.values()
    ]
    with (placeholder := st.empty()).container():
        render_incrementally(jobs, render_partial_results)
    placeholder.empty()
    # Outside the placeholder, the slider keeps its focus over a rerun.
    render_accuracy(settings, AccuracyComparison(group_results(grid, results)), usual_epsilons)
    return render_next_steps(settings, results)


def render_accuracy(
    settings: AttackSettings, report: AccuracyComparison, usual_epsilons: list[float]
) -> None:
    positions, median = report.list_epsilons(usual_epsilons[-1]), report.find_median_distance()
    default = min(positions, key=lambda position: abs(position - median))
    epsilon = settings.params.read_value("eps", partial(parse_epsilon, report), default)
    positions = sorted({*positions, epsilon})
    frames = [report.build_frame(position, CHART_NAME) for position in positions]
    start_index = positions.index(epsilon)

    def store_epsilon(index: int) -> None:
        for value in positions[index : index + 1]:  # the index comes from the browser
            is_linf = settings.norm == "linf"
            update_params(eps=f"{LEVEL_COUNT * value:g}/{LEVEL_COUNT}" if is_linf else f"{value:g}")

    viewer_column, chart_column = st.columns([4, 5], gap="medium")
    with viewer_column:
        viewer = ImageViewer("epsilon", on_scrub=store_epsilon)
        viewer.show_scrubber(frames, "Drag ε", start_index)
    with chart_column:
        figure = report.plot_curves(positions[-1])
        render_linked_chart(figure, CHART_NAME, frames[start_index], CHART_DESCRIPTION, False)
    render_table(report.build_table(sorted({epsilon, *(round(e, 9) for e in usual_epsilons)})))
    if failures := report.describe_failures():
        render_text(failures, "notice")
    render_text(
        "An image is robust at ε if it is classified correctly and the attack’s smallest "
        "perturbation is larger than ε. “Strongest” takes the best attack for each image. Even "
        "that is an upper bound, which a better attack could lower. The attacks are untargeted, "
        "with κ = 0. The table has the selected ε, and those that papers usually report.",
        "note",
    )
    render_csv_button(report.build_csv_rows(settings.loaded_model.card.name, positions), "accuracy")


def parse_epsilon(report: AccuracyComparison, text: str) -> float:
    """Parse the `eps` parameter. Only L∞ takes a fraction, so that its ε stays with that norm."""
    maximum, value = report.max_epsilon, parse_fraction(text)
    kind, is_valid = {
        "linf": ("a number or a fraction such as 8/255,", True),
        "l2": ("a decimal number", "/" not in text),
        "l0": ("a whole number", text.isdecimal()),
    }[report.norm]
    if not is_valid or not 0 <= value <= maximum:
        raise InputError(f"under this norm it must be {kind} from 0 to {maximum:g}")
    return abs(round(value, 9))


run_page("compare_attacks", render_page, ("count", "eps"), VIEWS)
