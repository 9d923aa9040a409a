"""Robust accuracy at any ε under each attack, read from the attacks' distances."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from cw_core.display import colours
from cw_core.display.quantities import (
    LEVEL_COUNT,
    NORM_NAMES,
    format_count,
    format_norm_value,
    format_percent,
)
from cw_core.engine.problem import compute_norm
from cw_core.evaluation.epsilons import is_robust_at
from cw_core.evaluation.intervals import compute_wilson_interval
from cw_core.experiments.comparison import ComparisonSetting
from cw_core.experiments.trials import Trial
from cw_core.report.formatting import TableRows, format_list
from cw_core.report.plotting.chart import Chart, Figure, build_axis
from cw_core.report.plotting.curves import build_distance_axis, convert_to_axis_units
from cw_core.report.plotting.frames import Bar, Frame

STRONGEST = "strongest"  # for each image, the attack that found the smallest perturbation
MAX_POSITION_COUNT = 256  # of the slider
_DASHES = ("solid", "dash", "dot", "dashdot", "longdash")  # keep coinciding curves visible
_CURSOR_TRACE_INDEX = 0


class AccuracyComparison:
    """The summary, bars, curves and table of untargeted attacks on the same labelled images.

    Attributes:
        distances: by attack, and then for `STRONGEST`. A misclassified image has 0, a failure ∞.
        max_epsilon: the distance from a black image to a white one.
    """

    def __init__(self, trials: Sequence[Trial[ComparisonSetting]]) -> None:
        self.norm, self.image_count = trials[0].first_result.norm, len(trials[0])
        image = trials[0].first_result.original
        full_range = torch.ones(image.numel())
        self.max_epsilon = float(compute_norm(full_range, self.norm, image.shape[1]))
        batches = trials[0].results
        labels = torch.cat([batch.labels for batch in batches if batch.labels is not None])
        is_misclassified = torch.cat([b.original_logits.argmax(1) for b in batches]) != labels
        self.attack_names = [trial.setting.attack for trial in trials]
        distances = torch.stack([trial.distance for trial in trials]).nan_to_num(math.inf)
        distances = distances.masked_fill(is_misclassified, 0)
        self.distances: dict[str, Tensor] = dict(zip(self.attack_names, distances, strict=True))
        self.distances[STRONGEST] = distances.amin(0)
        self.colours = dict(zip(self.attack_names, colours.SERIES, strict=False))
        self.colours[STRONGEST] = colours.NEUTRAL

    def count_robust(self, name: str, epsilon: float) -> int:
        return int(is_robust_at(self.distances[name], epsilon).sum())

    def compute_accuracy(self, name: str, epsilon: float) -> float:
        return self.count_robust(name, epsilon) / self.image_count

    def list_epsilons(self, usual_epsilon: float) -> list[float]:
        """Return evenly spaced round values from 0, past `usual_epsilon` and most distances."""
        finite = torch.cat([values[values.isfinite()] for values in self.distances.values()])
        maximum = 1.1 * max(usual_epsilon, float(finite.quantile(0.95)) if len(finite) else 0)
        if self.norm == "linf":
            step = 1 / LEVEL_COUNT
        else:
            step = 10.0 ** math.ceil(math.log10(maximum / MAX_POSITION_COUNT))
            step = max(step, 1) if self.norm == "l0" else step
        values = (round(index * step, 9) for index in range(math.ceil(maximum / step) + 1))
        return [value for value in values if value <= self.max_epsilon]

    def find_median_distance(self) -> float:
        """Return the ε at which half of the images that any attack can fool are fooled."""
        distances = self.distances[STRONGEST]
        fooled = distances[(distances > 0) & distances.isfinite()]
        return float(fooled.median()) if len(fooled) else 0.0

    def describe(self, epsilon: float) -> str:
        """State the accuracy at `epsilon`, and what the weakest attack would report instead."""
        budget = f"At ε = {format_norm_value(epsilon, self.norm)}"
        images = format_count(self.image_count, "image")
        clean, robust = (self.compute_accuracy(STRONGEST, value) for value in (0, epsilon))
        if robust == clean:
            return f"{budget}, accuracy on {images} stays at {format_percent(clean)} under attack."
        finding = (
            f"{budget}, accuracy on {images} falls from {format_percent(clean)} to "
            f"{format_percent(robust)}."
        )
        accuracies = {name: self.compute_accuracy(name, epsilon) for name in self.attack_names}
        if (highest := max(accuracies.values())) == robust:
            return finding + " All the attacks agree." * (len(accuracies) > 1)
        weakest = [name for name, accuracy in accuracies.items() if accuracy == highest]
        return f"{finding} {' or '.join(weakest)} alone would report {format_percent(highest)}."

    def describe_failures(self) -> str:
        """Return a sentence on the attacks that found nothing for some image, if any did."""
        clauses = [
            f"{name} on {failure_count} of {self.image_count}"
            for name in self.attack_names
            if (failure_count := int(self.distances[name].isinf().sum()))
        ]
        if not clauses:
            return ""
        return (
            f"Some attacks fail at every ε: {format_list(clauses)}. Those images count as robust "
            "under that attack, although this says more about the attack than about the network."
        )

    def build_frame(self, epsilon: float, chart_name: str) -> Frame:
        """Return the bars at `epsilon`, and the position of the cursor in `plot_curves`."""
        rows = [("clean", self.compute_accuracy(STRONGEST, 0), colours.SOURCE)] + [
            (name, self.compute_accuracy(name, epsilon), self.colours[name])
            for name in self.distances
        ]
        cursor = {"x": [convert_to_axis_units(epsilon, self.norm)] * 2}
        return Frame(
            summary=self.describe(epsilon),
            bars=[Bar(name, value, format_percent(value), colour) for name, value, colour in rows],
            bars_title="Accuracy under each attack",
            position_label=format_norm_value(epsilon, self.norm),
            trace_updates={chart_name: {_CURSOR_TRACE_INDEX: cursor}},
        )

    def plot_curves(self, max_epsilon: float) -> Figure:
        chart = Chart(370, top=10)
        x_title = f"ε: the largest {NORM_NAMES[self.norm]} distance allowed"
        x_limit = convert_to_axis_units(max_epsilon, self.norm)
        panel = chart.add_panel(
            build_distance_axis(self.norm, x_title, range=[-0.01 * x_limit, 1.01 * x_limit]),
            build_axis("robust accuracy", tickformat=".0%", range=[-0.04, 1.04]),
        )
        panel.add_line([], [-0.04, 1.04], colours.CURSOR, 5, hoverinfo="skip")
        styles = {STRONGEST: (9.0, "solid")} | {
            name: (2.5, dash) for name, dash in zip(self.attack_names, _DASHES, strict=False)
        }
        for name, (width, dash) in styles.items():
            distances = self.distances[name]
            epsilons = sorted({0, *distances[distances < max_epsilon].tolist(), max_epsilon})
            index = panel.add_line(
                [convert_to_axis_units(epsilon, self.norm) for epsilon in epsilons],
                [self.compute_accuracy(name, epsilon) for epsilon in epsilons],
                self.colours[name], width, dash, name=name, showlegend=True,
                opacity=0.45 if name == STRONGEST else 1, hovertemplate="%{y:.0%}",
            )  # fmt: skip
            chart.data[index]["line"]["shape"] = "hv"
        return chart.build_figure()

    def build_table(self, epsilons: Sequence[float]) -> TableRows:
        """Return the table that papers print: a row for each ε, and a column for each attack."""
        rows = []
        for epsilon in epsilons:
            robust_count = self.count_robust(STRONGEST, epsilon)
            interval = compute_wilson_interval(robust_count, self.image_count)
            rows.append(
                {
                    "ε": format_norm_value(epsilon, self.norm, with_decimal=True),
                    "images": str(self.image_count),
                    "clean": format_percent(self.compute_accuracy(STRONGEST, 0)),
                    **{
                        name: format_percent(self.compute_accuracy(name, epsilon))
                        for name in self.distances
                    },
                    "its 95% interval": " to ".join(map(format_percent, interval)),
                }
            )
        return rows

    def build_csv_rows(self, model_name: str, epsilons: Sequence[float]) -> list[dict[str, object]]:
        """Return the number of robust images under each attack, at each of `epsilons`."""
        return [
            {"network": model_name, "norm": self.norm, "eps": float(f"{epsilon:.6g}")}
            | {"images": self.image_count}
            | {f"robust under {name}": self.count_robust(name, epsilon) for name in self.distances}
            for epsilon in epsilons
        ]
