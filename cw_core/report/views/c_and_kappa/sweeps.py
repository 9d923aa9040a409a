"""Success rate and distance against κ, and against c."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from cw_core.display import colours
from cw_core.experiments.trials import Trial
from cw_core.report import paper_results
from cw_core.report.formatting import format_list
from cw_core.report.plotting.chart import Chart, Figure, Spec, build_axis, split_span
from cw_core.report.plotting.curves import (
    SUCCESS_AXIS,
    add_distance_curve,
    add_paper_curve,
    add_success_curve,
    build_distance_axis,
)
from cw_core.report.plotting.galleries import build_image_strip, format_outcome_label
from cw_core.report.trial_report import TrialReport, format_mean_distance, format_success_count

CLICKABLE_LAYOUT: Spec = {"clickmode": "event+select", "hovermode": "closest"}


@dataclass(frozen=True)
class _SweepReport(TrialReport[float]):
    """One trial for each value of the swept parameter. `kappa` and `c` are the sidebar's values."""

    kappa: float
    c: float | None

    @property
    def trials_by_value(self) -> dict[float, Trial[float]]:
        return {trial.setting: trial for trial in self.trials}

    @property
    def successful_trials(self) -> list[Trial[float]]:
        """The trials that succeed on every image."""
        return [trial for trial in self.trials if trial.success.all()]

    def _describe_failures(self, parameter: str) -> str:
        """Name each value of `parameter` with a failure."""
        clauses = []
        if partial_trials := [t for t in self.trials if 0 < t.success_count < len(t)]:
            counts = [
                f"{format_success_count(trial)} at {parameter} = {trial.setting:g}"
                for trial in partial_trials
            ]
            clauses.append(f"succeeds on only {format_list(counts)}.")
        if failed_values := [f"{t.setting:g}" for t in self.trials if not t.success_count]:
            scope = "" if self.is_single_image else " on every image"
            clauses.append(f"fails{scope} at {parameter} = {format_list(failed_values)}.")
        return f" The attack {' It '.join(clauses)}" if clauses else ""

    def _build_image_strips(self, parameter: str) -> list[Figure]:
        """Return a strip with x′ and δ of each trial, or nothing if there are several images."""
        if not self.is_single_image:
            return []
        results = [trial.first_result for trial in self.trials]
        titles = [f"{parameter} = {trial.setting:g}" for trial in self.trials]
        return [build_image_strip(results, titles, list(map(format_outcome_label, results)))]


class KappaSweepReport(_SweepReport):
    """The distance that each κ requires."""

    def describe_finding(self) -> str:
        prefix = "" if self.c is None else f"with c fixed at {self.c:g}, "
        mean_text = "" if self.is_single_image else " on average"
        match self.successful_trials:
            case []:
                scope = "" if self.is_single_image else " on all of them"
                finding = f"the attack reaches no margin κ of this sweep{scope}."
            case [trial]:
                distance = format_mean_distance(trial)
                finding = f"a margin of κ = {trial.setting:g} needs {distance}{mean_text}."
            case [first, *_, last]:
                finding = (
                    f"a margin of κ = {first.setting:g} needs {format_mean_distance(first)}"
                    f"{mean_text}, and κ = {last.setting:g} needs {format_mean_distance(last)}."
                )
        return prefix + finding + self._describe_failures("κ")

    def get_setting_columns(self, trial: Trial[float]) -> Mapping[str, object]:
        return {"c": self.c or "auto"}

    def build_figures(self) -> list[Figure]:
        chart = Chart(230 if self.is_single_image else 340, top=24, **CLICKABLE_LAYOUT)
        panel = chart.add_panel(
            build_axis("κ, the required margin in logits"),
            build_distance_axis(self.trials[0].first_result.norm),
        )
        add_distance_curve(panel, self.trials_by_value)
        panel.add_reference_line("selected κ", x=self.kappa)
        return [chart.build_figure(), *self._build_image_strips("κ")]


@dataclass(frozen=True)
class CSweepReport(_SweepReport):
    """The success rate and distance at each fixed c, as in the paper's Fig. 2."""

    # K×2: each c that the paper's binary search tried, and its distance (not finite on failure).
    binary_search_trials: Tensor | None

    def describe_finding(self) -> str:
        scope = "" if self.is_single_image else " on all of them"
        finding = f"no c of this sweep succeeds{scope} within its short descent."
        if trials := self.successful_trials:
            best, last = min(trials, key=lambda trial: trial.mean_distance), trials[-1]
            finding = (
                f"c = {best.setting:g} gives the smallest distance, {format_mean_distance(best)}"
            )
            if last is not best:
                finding += f", and c = {last.setting:g} gives {format_mean_distance(last)}"
            finding += "."
        return finding + self._describe_failures("c")

    def build_notes(self) -> list[str]:
        notes = []
        if self.binary_search_trials is not None:
            notes.append(
                "The paper finds c by binary search: it raises c after a failure, and lowers it "
                "after a success."
            )
        if self._is_paper_setup:
            notes.append(
                "The paper’s curves are estimated from its Fig. 2, whose distances appear to be "
                "squared. These are their square roots."
            )
        return [" ".join(notes)] if notes else []

    @property
    def _is_paper_setup(self) -> bool:
        result = self.trials[0].first_result
        is_targeted = result.targets is not None
        return is_targeted and (self.context.model_name, result.norm, self.kappa) == (
            "mnist",
            "l2",
            0,
        )

    def get_setting_columns(self, trial: Trial[float]) -> Mapping[str, object]:
        return {"c": trial.setting}

    def build_figures(self) -> list[Figure]:
        chart, result = Chart(340, top=24, **CLICKABLE_LAYOUT), self.trials[0].first_result
        left, right = split_span(2, 0.1)
        c_axis = build_axis("c, the weight of the objective f", type="log", dtick=1)
        success_rows = (0, 1 if self.binary_search_trials is None else 0.55)
        success_panel = chart.add_panel(c_axis, SUCCESS_AXIS, "", left, success_rows)
        distance_panel = chart.add_panel(
            c_axis | {"matches": success_panel.x_ref}, build_distance_axis(result.norm), "", right
        )
        add_success_curve(success_panel, self.trials_by_value, colours.OURS, "descent at a fixed c")
        add_distance_curve(distance_panel, self.trials_by_value)
        if self._is_paper_setup:
            label = "the paper, over 1,000 images"
            add_paper_curve(success_panel, paper_results.SUCCESS_BY_C, label)
            add_paper_curve(
                distance_panel,
                {c: math.sqrt(value) for c, value in paper_results.SQUARED_DISTANCE_BY_C.items()},
            )
        if self.c:
            distance_panel.add_reference_line("selected c", x=self.c)
        if self.binary_search_trials is not None and len(self.binary_search_trials):
            c, distances = self.binary_search_trials.T
            is_success = distances.isfinite()
            x_axis = c_axis | {"title": {}, "matches": success_panel.x_ref, "showticklabels": False}
            y_axis = build_axis("trial", autorange="reversed", tickvals=[1, len(c)], showgrid=False)
            symbols = ["circle" if success else "x" for success in is_success]
            chart.add_panel(x_axis, y_axis, "", left, (0.62, 1)).add_line(
                c, list(range(1, len(c) + 1)), colours.TARGET, 1.5, mode="lines+markers",
                marker={"size": 9, "symbol": symbols},
                name="binary search (× marks a failure)", showlegend=True, hoverinfo="skip",
            )  # fmt: skip
            distance_panel.add_markers(
                c[is_success], distances[is_success], colours.TARGET, 9, hoverinfo="skip"
            )
        return [chart.build_figure(), *self._build_image_strips("c")]
