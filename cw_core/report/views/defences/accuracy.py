"""Robust accuracy against ε: undefended, and defended under a naive and an adaptive attack."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch

from cw_core.display import colours
from cw_core.display.quantities import (
    NORM_NAMES,
    format_count,
    format_norm_value,
    format_percent,
    format_with_interval,
)
from cw_core.evaluation.accuracy import Robustness
from cw_core.report.formatting import TableRows
from cw_core.report.plotting.chart import Chart, Figure, build_axis, escape_label
from cw_core.report.plotting.curves import build_distance_axis, convert_to_axis_units

EPSILON_STEP_COUNT = 60


class AttackScenario(NamedTuple):
    """A model, its defence if any, and the kind of attack. The fields are CSV columns."""

    network: str
    defence: str = ""
    adaptive: bool = True

    @property
    def label(self) -> str:
        if not self.defence:
            return f"{self.network}, no defence"
        return f"with {self.defence}, {'adaptive' if self.adaptive else 'naive'} attack"


@dataclass(frozen=True)
class AccuracyReport:
    """The summary, curves and table of a defence's robust accuracy.

    `robustness_results` holds, in order, the undefended model, the naive attack, the adaptive
    attack and optionally an adversarially trained model. The figure and the table can be built
    from any prefix of these; `describe` needs the first three.
    """

    robustness_results: Mapping[AttackScenario, Robustness]
    epsilon: float  # the conventional perturbation budget, at which the scenarios are compared
    # The colour and width of each curve, in the order of `robustness_results`.
    LINE_STYLES: ClassVar[tuple[tuple[str, float], ...]] = (
        (colours.SOURCE, 6), (colours.FAILURE, 3), (colours.OURS, 3), (colours.SUCCESS, 3),
    )  # fmt: skip

    @property
    def norm(self) -> str:
        return next(iter(self.robustness_results.values())).norm

    @property
    def epsilon_label(self) -> str:
        return f"ε = {format_norm_value(self.epsilon, self.norm, with_decimal=True)}"

    def describe(self) -> str:
        """Compare the accuracies at `epsilon`, and state whether the gain is significant."""
        undefended, naive, adaptive, *_ = self.robustness_results.values()
        undefended_accuracy, naive_accuracy, adaptive_accuracy = (
            result.accuracy(self.epsilon) for result in (undefended, naive, adaptive)
        )
        (_, undefended_upper), (naive_lower, _), (adaptive_lower, adaptive_upper) = (
            result.interval(self.epsilon) for result in (undefended, naive, adaptive)
        )
        if adaptive.broken.any() or undefended.broken.any():
            verdict = "A self-check failed, so this comparison is inconclusive."
        elif min(adaptive_lower, naive_lower) > undefended_upper:
            verdict = "The defence helps at this ε, though it may not under another norm."
        elif min(naive_accuracy, adaptive_accuracy) > undefended_accuracy:
            verdict = "The defence may help at this ε, but on so few images its gain may be chance."
        else:
            verdict = "The defence gains nothing at this ε."
        summary = (
            f"{verdict} At {self.epsilon_label} on "
            f"{format_count(len(undefended.distance), 'image')}, robust accuracy is "
            f"{format_percent(naive_accuracy)} against the naive attack, "
            f"{format_percent(adaptive_accuracy)} against the adaptive attack, and "
            f"{format_percent(undefended_accuracy)} with no defence."
        )
        if naive_lower > adaptive_upper:
            summary += " The naive attack overestimates it."
        if adaptive.accuracy(0) < undefended.accuracy(0):
            summary += (
                f" The defence lowers clean accuracy from {format_percent(undefended.accuracy(0))} "
                f"to {format_percent(adaptive.accuracy(0))}."
            )
        return summary

    def describe_failed_checks(self) -> list[str]:
        """Return a message that names the failed self-checks, for each scenario that has any."""
        return [
            f"A self-check failed ({scenario.label}). {obstacle}"
            for scenario, result in self.robustness_results.items()
            for obstacle in result.obstacles
            if obstacle.kind == "broken"
        ]

    def _select_epsilons(self) -> list[float]:
        """Return `epsilon` and a grid from 0 that covers it and 90% of the finite distances."""
        distances = torch.cat([result.distance for result in self.robustness_results.values()])
        finite = distances[distances.isfinite()]
        limit = max(1.25 * self.epsilon, 1.1 * float(finite.quantile(0.9)) if len(finite) else 0)
        grid = (
            float(f"{limit * step / EPSILON_STEP_COUNT:.3g}")
            for step in range(EPSILON_STEP_COUNT + 1)
        )
        return sorted({self.epsilon, *(round(e) if self.norm == "l0" else e for e in grid)})

    def build_figure(self) -> Figure:
        """Plot each scenario's accuracy curve, with its 95% confidence band."""
        chart, epsilons = Chart(380, top=24), self._select_epsilons()
        x_title = f"ε, the largest {NORM_NAMES[self.norm]} distance allowed"
        xs = [convert_to_axis_units(epsilon, self.norm) for epsilon in epsilons]
        panel = chart.add_panel(
            build_distance_axis(self.norm, x_title, range=[0, xs[-1]]),
            build_axis("robust accuracy", tickformat=".0%", range=[-0.03, 1.03]),
        )
        for (scenario, result), (colour, width) in zip(
            self.robustness_results.items(), self.LINE_STYLES, strict=False
        ):
            curve = result.compute_accuracy_curve(epsilons)
            suffix = " (self-check failed)" if result.broken.any() else ""
            panel.add_line(
                xs + xs[::-1], curve.lower + curve.upper[::-1], colour, 0, "solid",
                legendgroup=scenario.label, fill="toself", fillcolor=colour, opacity=0.1,
                hoverinfo="skip",
            )  # fmt: skip
            panel.add_line(
                xs, curve.accuracy, colour, width, "solid" if scenario.adaptive else "dash",
                name=escape_label(scenario.label, 50) + suffix, showlegend=True,
                legendgroup=scenario.label,
                hovertemplate="%{x}: %{y:.0%}<extra></extra>",
            )  # fmt: skip
        panel.add_reference_line(
            self.epsilon_label, x=convert_to_axis_units(self.epsilon, self.norm)
        )
        return chart.build_figure()

    def build_table(self) -> TableRows:
        """Return each scenario's clean accuracy, robust accuracy and median distance."""

        def build_row(scenario: AttackScenario, result: Robustness) -> dict[str, str]:
            accuracy = format_with_interval(
                result.accuracy(self.epsilon), result.interval(self.epsilon)
            )
            median = float(result.distance.median())
            median_text = (
                format_norm_value(median, self.norm) if median < math.inf else "no attack found"
            )
            if broken_count := int(result.broken.sum()):
                accuracy += f"; {broken_count} not counted as robust after a failed self-check"
                median_text = f"at most {median_text}" if median < math.inf else median_text
            return {
                "network": scenario.label,
                "clean accuracy": format_percent(result.accuracy(0)),
                f"robust accuracy at {self.epsilon_label}, with 95% interval": accuracy,
                "median distance": median_text,
            }

        return [build_row(scenario, result) for scenario, result in self.robustness_results.items()]

    def build_csv_rows(self) -> list[dict[str, object]]:
        """Return a row for each point of each accuracy curve."""
        epsilons = self._select_epsilons()
        return [
            scenario._asdict()
            | {
                "images": len(result.distance),
                "broken": int(result.broken.sum()),
                "norm": result.norm,
                "eps": round(epsilon, 6),
                "accuracy": round(accuracy, 4),
                "low": round(lower, 4),
                "high": round(upper, 4),
            }
            for scenario, result in self.robustness_results.items()
            for epsilon, accuracy, lower, upper in zip(
                *result.compute_accuracy_curve(epsilons), strict=True
            )
        ]
