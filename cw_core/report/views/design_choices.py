"""Comparisons of the paper's objectives, box constraints, optimisers and L∞ penalties."""

import math
from collections.abc import Mapping

import torch

from cw_core.attacks.paper.objectives import OBJECTIVES
from cw_core.display import colours
from cw_core.display.quantities import format_norm_value, format_number, format_percent
from cw_core.experiments.design_choices import (
    LinfPenalty,
    ObjectiveCurves,
    OptimiserSetting,
    VariantSetting,
)
from cw_core.experiments.trials import Trial
from cw_core.report import paper_results
from cw_core.report.formatting import TableRows, format_list
from cw_core.report.plotting.chart import Chart, Figure, build_axis, split_span
from cw_core.report.plotting.curves import build_distance_axis, convert_to_axis_units
from cw_core.report.plotting.galleries import build_image_grid
from cw_core.report.trial_report import TrialReport, format_mean_distance, format_trial_distance
from cw_core.report.views.compare_attacks import SideBySideReport
from cw_core.report.views.logit_path.path import ALPHA_AXIS

MAX_EQUIVALENT_DISTANCE_RATIO = 1.15  # optimisers within this ratio are reported as equally good
# Objectives that are defined on probabilities have dashed or dotted lines.
_LINE_STYLES = {
    "f1": (colours.SERIES[1], "solid"),
    "f2": (colours.SERIES[2], "dash"),
    "f3": (colours.SERIES[3], "dash"),
    "f4": (colours.SERIES[4], "dot"),
    "f5": (colours.SERIES[5], "solid"),
    "f6": (colours.OURS, "solid"),
    "f7": (colours.NEUTRAL, "solid"),
}


def plot_objectives(curves: ObjectiveCurves) -> Figure:
    """Plot the value and the gradient norm of each objective against α."""
    chart = Chart(420)
    left, right = split_span(2, 0.11)
    value_panel = chart.add_panel(
        ALPHA_AXIS, build_axis("f", type="log", dtick=1), "The objective’s value", left
    )
    gradient_panel = chart.add_panel(
        ALPHA_AXIS, build_axis("‖∇f‖", type="log"), "The norm of its gradient", right
    )
    for name, (colour, dash) in _LINE_STYLES.items():
        for panel, values in (
            (value_panel, curves.values[name]),
            (gradient_panel, curves.gradient_norms[name]),
        ):
            panel.add_line(
                curves.alphas,
                values.where(values > 0, torch.nan),
                colour,
                5 if name == "f6" else 2.5,
                dash,
                name=f"{name} = {OBJECTIVES[name].formula}",
                legendgroup=name,
                showlegend=panel is value_panel,
                hovertemplate="%{y:.3g}",
            )
    return chart.build_figure()


def describe_objectives(curves: ObjectiveCurves) -> str:
    """State how much the gradient norms of f6 and f2 vary between x and x′."""

    def describe_variation(name: str) -> str:
        norms = curves.gradient_norms[name]
        min_norm, max_norm = float(norms.min()), float(norms.max())
        if min_norm == 0:
            return f"is exactly 0 for {(norms == 0).float().mean():.0%} of the line"
        return f"varies by a factor of {format_number(max_norm / min_norm)}"

    return (
        f"From x to x′, the gradient norm of f6, which uses logits, {describe_variation('f6')}. "
        f"That of f2, which uses probabilities, {describe_variation('f2')}. The less it varies, "
        "the better one c suits the whole descent."
    )


def describe_zero_gradients(curves: ObjectiveCurves) -> str:
    """Name the objectives whose gradient is 0 somewhere, which the chart cannot show, if any."""
    names = [name for name, norms in curves.gradient_norms.items() if not norms.all()]
    if not names:
        return ""
    return (
        f"The logarithmic axis cannot show 0, so the gradient of {format_list(names)} is missing "
        "wherever it is exactly 0. "
    )


class VariantsReport(TrialReport[VariantSetting]):
    """Each objective under each box constraint, as in the paper's Table III."""

    def describe_finding(self) -> str:
        successful_trials = [trial for trial in self.trials if trial.success.all()]
        if not successful_trials:
            return "every combination fails at least once."
        best, worst = (
            f"{format_mean_distance(trial)} ({trial.setting.objective} with the "
            f"{trial.setting.box} box)"
            for trial in (
                min(successful_trials, key=lambda t: t.mean_distance),
                max(successful_trials, key=lambda t: t.mean_distance),
            )
        )
        failed_names = sorted({t.setting.objective for t in self.trials if not t.success.all()})
        failures = f" {format_list(failed_names)} failed at least once." if failed_names else ""
        return f"the combinations that always succeed need from {best} to {worst}.{failures}"

    def build_notes(self) -> list[str]:
        if self.context.model_name != "mnist":
            return []
        return ["The paper’s Table III appears to hold squared distances, hence the square roots."]

    def _group_by_objective(self) -> dict[str, list[Trial[VariantSetting]]]:
        """Return the trials of each objective that has run under as many boxes as f1."""
        groups: dict[str, list[Trial[VariantSetting]]] = {}
        for trial in self.trials:
            groups.setdefault(trial.setting.objective, []).append(trial)
        return {name: group for name, group in groups.items() if len(group) == len(groups["f1"])}

    def build_figures(self) -> list[Figure]:
        columns = self._group_by_objective()
        rows = list(zip(*columns.values(), strict=True))
        results = [[trial.first_result for trial in row] for row in rows]
        box_names = [row[0].setting.box for row in rows]
        titles = (
            "box constraint",
            "objective" if self.is_single_image else "objective, on the first image",
        )
        return [build_image_grid(results, box_names, list(columns), titles)]

    def build_table(self) -> TableRows:
        return [
            {"objective": objective} | {t.setting.box: self._format_cell(t) for t in trials}
            for objective, trials in self._group_by_objective().items()
        ]

    def _format_cell(self, trial: Trial[VariantSetting]) -> str:
        distance = format_trial_distance(trial)
        if self.context.model_name != "mnist":
            return distance
        objective, box = trial.setting
        squared_distance, success_rate = paper_results.TABLE_III[objective][box]
        rate_text = f" ({format_percent(success_rate)})" if success_rate < 1 else ""
        paper_distance = math.sqrt(squared_distance or 0)
        return f"{distance}; paper: √{squared_distance:g} = {paper_distance:.2f}{rate_text}"


class OptimisersReport(SideBySideReport[OptimiserSetting]):
    """Gradient descent, momentum and Adam, and Adam with restarts."""

    label_column = "optimiser"

    def format_setting(self, setting: OptimiserSetting) -> str:
        name = {"plain": "gradient descent", "adam": "Adam"}.get(
            setting.optimiser, setting.optimiser
        )
        return name + (f", {setting.starts} starts" if setting.starts > 1 else "")

    def describe_finding(self) -> str:
        finding = super().describe_finding()
        single_start_trials = [trial for trial in self.trials if trial.setting.starts == 1]
        distances = [trial.mean_distance for trial in single_start_trials]
        all_succeed = all(trial.success.all() for trial in single_start_trials)
        if all_succeed and max(distances) <= MAX_EQUIVALENT_DISTANCE_RATIO * min(distances):
            return f"{finding} As in the paper, the three optimisers do about equally well."
        return (
            f"{finding} The three optimisers differ on these short descents. The paper, with far "
            "longer ones, found them equally good."
        )


class PenaltiesReport(SideBySideReport[LinfPenalty]):
    """The L∞ attack with a penalty on ‖δ‖∞ itself, and with the paper's penalty beyond τ."""

    label_column = "penalty"

    def format_setting(self, setting: LinfPenalty) -> str:
        return {"largest": "the penalty on ‖δ‖∞", "tau": "the penalty above τ"}[setting]

    def get_setting_columns(self, trial: Trial[LinfPenalty]) -> Mapping[str, object]:
        return {"penalty": trial.setting}

    def build_notes(self) -> list[str]:
        final_distances = [
            format_norm_value(float(trial.first_result.trace[0].distance[-1]), "linf")
            for trial in self.trials
        ]
        return [
            "A dotted line in the left panel marks a descent’s nearest adversarial example. The "
            f"descents themselves end at {format_list(final_distances)}."
        ]

    def build_figures(self) -> list[Figure]:
        chart = Chart(340)
        left, right = split_span(2, 0.1)
        step_axis = build_axis("step")
        distance_panel = chart.add_panel(
            step_axis, build_distance_axis("linf"), "The largest value of δ", left
        )
        margin_panel = chart.add_panel(
            step_axis, build_axis("margin"), "The margin: success is above 0", right
        )
        for trial, colour in zip(self.trials, (colours.FAILURE, colours.OURS), strict=False):
            trace, label = trial.first_result.trace[0], self.format_setting(trial.setting)
            steps = trace.step.float()
            distances = convert_to_axis_units(trace.distance, "linf")
            distance_panel.add_line(steps, distances, colour, name=label, showlegend=True)
            margin_panel.add_line(steps, trace.margin, colour, 2, name=label)
            if trial.success_count:
                best_distance = convert_to_axis_units(trial.mean_distance, "linf")
                distance_panel.add_reference_line(y=best_distance, colour=colour)
        margin_panel.add_reference_line(y=0)
        return [chart.build_figure()]
