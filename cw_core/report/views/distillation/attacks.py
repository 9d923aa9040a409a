"""The success of C&W and the baselines against defensively distilled networks."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from cw_core.display import colours
from cw_core.display.quantities import NORM_NAMES, format_count, format_norm_value, format_number
from cw_core.engine.problem import NORMS, Norm
from cw_core.experiments.comparison import CW_NAME
from cw_core.experiments.distillation import (
    GRADIENT_SOURCES,
    GradientSource,
    GradientSourceSetting,
    NetworkSetting,
    TemperatureSetting,
)
from cw_core.experiments.trials import Trial
from cw_core.report import paper_results
from cw_core.report.formatting import TableRows, format_list
from cw_core.report.plotting.chart import Chart, Figure, build_axis, escape_label, split_span
from cw_core.report.plotting.curves import (
    LINE_WIDTHS,
    SUCCESS_AXIS,
    add_distance_curve,
    add_paper_curve,
    add_success_curve,
    build_distance_axis,
    convert_to_axis_units,
)
from cw_core.report.trial_report import (
    TrialReport,
    format_mean_distance,
    format_success_count,
    format_trial_distance,
)

GRADIENT_SOURCE_LABELS: dict[GradientSource, str] = {
    "softmax": "through softmax",
    "divided": "logits ÷ T, then softmax",
    "logits": "on the logits",
}
# An outlier's distance exceeds this multiple of the same attack's with its best gradient source.
OUTLIER_DISTANCE_FACTOR = 3


class BaselinesReport(TrialReport[GradientSourceSetting]):
    """Each baseline with each gradient source, and C&W.

    An outlier succeeds only by destroying the image, so it is not a valid success.
    """

    def _select_trials(self, attack_name: str) -> list[Trial[GradientSourceSetting]]:
        """Return the attack's trials, in the order of `GRADIENT_SOURCES`."""
        return [trial for trial in self.trials if trial.setting.attack == attack_name]

    def count_outliers(self, trial: Trial[GradientSourceSetting]) -> int:
        if trial.setting.attack == CW_NAME:
            return 0
        distances = torch.stack([t.distance for t in self._select_trials(trial.setting.attack)])
        min_distances = distances.nan_to_num(torch.inf).amin(0)
        return int((trial.distance > OUTLIER_DISTANCE_FACTOR * min_distances).sum())

    def count_valid_successes(self, trial: Trial[GradientSourceSetting]) -> int:
        return trial.success_count - self.count_outliers(trial)

    def describe_finding(self) -> str:
        baseline_trials = [trial for trial in self.trials if trial.setting.attack != CW_NAME]
        softmax_count, divided_count, logits_count = (
            sum(self.count_valid_successes(t) for t in baseline_trials if t.setting.route == source)
            for source in GRADIENT_SOURCES
        )
        attack_count = sum(map(len, baseline_trials)) // len(GRADIENT_SOURCES)
        finding = (
            f"{softmax_count} of {attack_count} earlier attacks on {self.context.model_name} "
            f"succeed through softmax, {divided_count} once its logits are divided by T, and "
            f"{logits_count} on the logits. "
            f"C&W succeeds in {format_success_count(*self._select_trials(CW_NAME))}."
        )
        if outlier_count := sum(map(self.count_outliers, baseline_trials)):
            finding += f" These counts exclude {format_count(outlier_count, 'outlier')}."
        return finding

    def build_notes(self) -> list[str]:
        if not any(map(self.count_outliers, self.trials)):
            return []
        return [
            f"An outlier changes the prediction, but at over {OUTLIER_DISTANCE_FACTOR} times the "
            "distance that the same attack needs in another column."
        ]

    def get_setting_columns(self, trial: Trial[GradientSourceSetting]) -> Mapping[str, object]:
        return trial.setting._asdict() | {"wild successes": self.count_outliers(trial)}

    def build_table(self) -> TableRows:
        rows: dict[tuple[str, Norm], dict[str, str]] = {}
        for trial in self.trials:
            attack_name, norm, gradient_source = trial.setting
            empty_row = (
                {"attack": attack_name}
                | dict.fromkeys(GRADIENT_SOURCE_LABELS.values(), "")
                | {"explanation": self._explain_outcome(attack_name)}
            )
            cell = format_trial_distance(trial)
            if outlier_count := self.count_outliers(trial):
                cell += (
                    ", an outlier"
                    if self.is_single_image
                    else f", {format_count(outlier_count, 'outlier')}"
                )
            row = rows.setdefault((attack_name, norm), empty_row)
            row[GRADIENT_SOURCE_LABELS[gradient_source]] = cell
        return list(rows.values())

    def _explain_outcome(self, attack_name: str) -> str:
        """State whether softmax masks the attack's gradient, once all its trials have run."""
        if attack_name == CW_NAME:
            return "It never uses softmax."
        trials = self._select_trials(attack_name)
        softmax_count, *other_counts = map(self.count_valid_successes, trials)
        if len(other_counts) < 2:
            return ""
        if softmax_count < max(other_counts):
            return "Softmax masks its gradient."
        if softmax_count == len(self.trials[0]):
            return "Softmax does not stop it."
        return "It does no better without softmax."


@dataclass(frozen=True)
class TemperaturesReport(TrialReport[TemperatureSetting]):
    """Success rate and distance against the distillation temperature."""

    students: Mapping[int, str]  # model names, by temperature

    def _select_trials(self, attack_name: str) -> dict[float, Trial[TemperatureSetting]]:
        """Return the attack's trials, by temperature."""
        return {t.setting.temperature: t for t in self.trials if t.setting.attack == attack_name}

    def describe_finding(self) -> str:
        cw_trials = self._select_trials(CW_NAME).values()
        finding = f"C&W succeeds in {format_success_count(*cw_trials)} attacks on the students"
        if distances := sorted(trial.mean_distance for trial in cw_trials if trial.success_count):
            min_distance, max_distance = format_number(distances[0]), format_number(distances[-1])
            mean_text = "" if self.is_single_image else " on average"
            finding += f", at L2 = {min_distance} to {max_distance}{mean_text}"
        baseline_names = dict.fromkeys(t.setting.attack for t in self.trials)
        counts = [
            f"{name} succeeds in {format_success_count(*self._select_trials(name).values())}"
            for name in baseline_names
            if name != CW_NAME
        ]
        return f"{finding}. Through softmax, {format_list(counts)}."

    def get_setting_columns(self, trial: Trial[TemperatureSetting]) -> Mapping[str, object]:
        return {"network": self.students[trial.setting.temperature]} | trial.setting._asdict()

    def build_figures(self) -> list[Figure]:
        chart = Chart(360)
        x_axis = build_axis("distillation temperature T", type="log", tickvals=list(self.students))
        left, right = split_span(2, 0.1)
        success_panel = chart.add_panel(x_axis, SUCCESS_AXIS, "Which attacks succeed", left)
        distance_panel = chart.add_panel(
            x_axis, build_distance_axis("l2"), "The distance that C&W needs", right
        )
        attack_names = dict.fromkeys(trial.setting.attack for trial in self.trials)
        for name, colour, width in zip(attack_names, colours.SERIES, LINE_WIDTHS, strict=False):
            add_success_curve(success_panel, self._select_trials(name), colour, name, width)
        add_distance_curve(distance_panel, self._select_trials(CW_NAME))
        if self.context.model_name == "mnist" and self.trials[0].first_result.targets is not None:
            label = "the earlier attack, in the paper"
            add_paper_curve(success_panel, paper_results.BASELINE_SUCCESS_BY_TEMPERATURE, label)
            min_distance, max_distance = paper_results.DISTANCE_RANGE_OVER_TEMPERATURES
            distance_panel.add_reference_line(y=min_distance)
            distance_panel.add_reference_line(y=max_distance)
            x_ref = f"{distance_panel.x_ref} domain"
            distance_panel.add_annotation(
                "the paper’s range", 0.5, max_distance, xref=x_ref, yanchor="top"
            )
        return [chart.build_figure()]


@dataclass(frozen=True)
class DistancesReport(TrialReport[NetworkSetting]):
    """C&W's distance on several networks under each norm. The first network is undefended."""

    selected_norm: Norm

    def describe_finding(self) -> str:
        reference, *others = (t for t in self.trials if t.setting.norm == self.selected_norm)

        def describe_trial(trial: Trial[NetworkSetting]) -> str:
            location = f"on {trial.setting.network}"
            if not trial.success_count:
                return f"{location} it fails"
            if not trial.success.all():
                return f"{location} it needs {format_mean_distance(trial)} where it succeeds"
            if trial is reference or not (reference.success.all() and reference.mean_distance):
                return f"{location} it needs {format_mean_distance(trial)}"
            return f"{location} {trial.mean_distance / reference.mean_distance:.1f} times as much"

        return (
            f"{format_success_count(*self.trials)} C&W attacks succeed. As for the "
            f"{NORM_NAMES[self.selected_norm]} attack, "
            f"{format_list([describe_trial(trial) for trial in (reference, *others)])}."
        )

    def build_figures(self) -> list[Figure]:
        chart = Chart(320)
        model_names = list(dict.fromkeys(trial.setting.network for trial in self.trials))
        bar_colours = colours.SUCCESS, colours.OURS, colours.FAILURE, colours.SERIES[3]
        for norm, columns in zip(NORMS, split_span(len(NORMS), 0.1), strict=True):
            x_axis = {"visible": False, "range": [-0.6, len(model_names) - 0.4]}
            panel = chart.add_panel(x_axis, build_distance_axis(norm), NORM_NAMES[norm], columns)
            for index, trial in enumerate(t for t in self.trials if t.setting.norm == norm):
                height = trial.mean_distance if trial.success_count else 0
                label = format_norm_value(height, norm) if trial.success_count else "failed"
                if 0 < trial.success_count < len(trial):
                    label += f"<br>{format_success_count(trial)}"
                panel.add_trace(
                    type="bar", x=[index], y=[convert_to_axis_units(height, norm)],
                    text=[label], hoverinfo="skip",
                    name=escape_label(model_names[index], 40), showlegend=norm == NORMS[0],
                    marker={"color": bar_colours[index]},
                )  # fmt: skip
        return [chart.build_figure()]
