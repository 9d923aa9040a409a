"""Measure and render robust accuracy against ε, for the pages that compare several models."""

from collections.abc import Mapping, Sequence
from functools import partial

import streamlit as st
from torch import Tensor, nn

from cw_core import robustness
from cw_core.display.quantities import format_count
from cw_core.engine.problem import Norm
from cw_core.evaluation.accuracy import Robustness, concatenate_robustness
from cw_core.report.views.defences.accuracy import AccuracyReport, AttackScenario
from pages.controls import AttackSettings
from pages.controls.views import SEGMENTED_CONTROL_KWARGS
from pages.jobs import render_incrementally
from pages.rendering import render_chart, render_csv_button, render_table, render_text

type LabelledBatch = tuple[Tensor, Tensor]  # N×C×H×W images, and their N labels

IMAGE_COUNTS, BATCH_SIZE = (20, 50, 100), 25
ACCURACY_NOTE = (
    "These attacks are untargeted, with κ = 0. As in papers, their pixel values are real numbers, "
    "not 8-bit. The bands are 95% confidence intervals. Each curve is an upper bound, which a "
    "stronger attack could lower."
)


def select_labelled_batches(settings: AttackSettings) -> list[LabelledBatch]:
    """Render the control for the `count` parameter, and return that many labelled samples."""
    samples = settings.loaded_model.samples
    image_counts = dict.fromkeys(min(count, len(samples)) for count in IMAGE_COUNTS)
    options = {str(count): format_count(count, "image") for count in image_counts}
    selected_count = settings.params.render_choice(
        st.segmented_control, "Images", "count", options, **SEGMENTED_CONTROL_KWARGS
    )
    return list(samples.iter_labelled_batches(int(selected_count), BATCH_SIZE))


def run_accuracy_experiment(
    models: Mapping[AttackScenario, nn.Module],
    batches: Sequence[LabelledBatch],
    norm: Norm,
    epsilon: float,
    report_type: type[AccuracyReport] = AccuracyReport,
) -> None:
    """Run `robustness` on each of `models`, and update the report as the batches finish.

    Args:
        epsilon: the budget at which the report compares the models.
    """

    def render_report(batch_results: list[Robustness], key_suffix: str) -> None:
        results = {
            scenario: concatenate_robustness(batch_results[index :: len(models)])
            for index, scenario in enumerate(list(models)[: len(batch_results)])
        }
        report = report_type(results, epsilon)
        summary = f"So far, {len(results)} of {len(models)} curves are complete."
        render_text(summary := report.describe() if len(results) == len(models) else summary)
        for message in report.describe_failed_checks():
            render_text(message, "notice")
        render_chart(report.build_figure(), f"accuracy{key_suffix}", summary)
        render_table(report.build_table())
        if not key_suffix:
            render_csv_button(report.build_csv_rows(), "accuracy")

    jobs = [
        partial(robustness, model, *batch, norm, adaptive=scenario.adaptive)
        for batch in batches
        for scenario, model in models.items()
    ]
    render_incrementally(jobs, render_report)
