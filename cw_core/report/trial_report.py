"""The base class of the reports on an experiment's trials, and the text and columns they share."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from torch import Tensor

from cw_core.display.quantities import NORM_NAMES, format_count, format_distance, format_norm_value
from cw_core.engine.result import Result
from cw_core.experiments.trials import Trial
from cw_core.report.formatting import TableRows, format_reference
from cw_core.report.paper_results import ReferenceValue
from cw_core.report.plotting.chart import Figure


class ReportContext(NamedTuple):
    """The model and the images that the trials attacked."""

    model_name: str
    class_names: Sequence[str]
    image_description: str  # such as "this image", or "10 images, each to a random class"
    target_name: str = ""  # a class index as text, or how each target was chosen, such as "random"


@dataclass(frozen=True)
class TrialReport[Setting](ABC):
    """A summary, figures, a table and CSV rows, all derived from `trials`.

    The figures and the table accept the first few trials of a running experiment. The summary
    requires all of them.
    """

    trials: Sequence[Trial[Setting]]
    context: ReportContext

    @property
    def results(self) -> list[Result]:
        return [result for trial in self.trials for result in trial.results]

    @property
    def is_single_image(self) -> bool:
        return len(self.trials[0]) == 1

    @property
    def is_trivial(self) -> bool:
        """Whether all attacks succeeded with δ = 0. Among targeted ones, untargeted are ignored."""
        targeted = [result for result in self.results if result.targets is not None]
        return all(is_already_adversarial(result).all() for result in targeted or self.results)

    @property
    def norm_name(self) -> str:
        """The display name of the first trial's norm."""
        return NORM_NAMES[self.trials[0].first_result.norm]

    @abstractmethod
    def describe_finding(self) -> str:
        """Return the text that follows "On this image, " in the summary."""

    def build_summary(self) -> str:
        if self.is_trivial and self.results[0].targets is None:
            return (
                f"The network already misclassifies {self.context.image_description}, so an "
                "untargeted attack has nothing to change. Pick a target, or another image."
            )
        if self.is_trivial:
            return (
                "The network already predicts the target, so an attack has nothing to change. "
                "Pick another target."
            )
        preposition = "On" if self.is_single_image else "Over"
        summary = f"{preposition} {self.context.image_description}, {self.describe_finding()}"
        trivial_counts: Counter[str] = Counter()
        for result in self.results:
            cause = "misclassified the image" if result.targets is None else "predicted the target"
            trivial_counts[cause] += int(is_already_adversarial(result).sum())
        for cause, count in (+trivial_counts).items():
            summary += (
                f" In {format_count(count, 'attack')} the network already {cause}, which counts "
                "as a success at distance 0."
            )
        return summary

    def build_notes(self) -> list[str]:
        """Return paragraphs that explain the figures and the table."""
        return []

    def build_figures(self) -> list[Figure]:
        return []

    def build_table(self) -> TableRows:
        return []

    def build_csv_rows(self) -> list[dict[str, object]]:
        return [
            self.get_common_columns(trial)
            | dict(self.get_setting_columns(trial))
            | build_outcome_columns(trial.distance.tolist())
            for trial in self.trials
        ]

    def get_common_columns(self, trial: Trial[Setting]) -> dict[str, object]:
        """Return the CSV columns of every report, with the values that the attack actually used."""
        result = trial.first_result
        return {
            "network": self.context.model_name,
            "images": self.context.image_description,
            "targeted": result.targets is not None,
            "norm": result.norm,
            "kappa": float(f"{float(result.kappa):.6g}"),
            "solver": result.solver,
        }

    def get_setting_columns(self, trial: Trial[Setting]) -> Mapping[str, object]:
        """Return the CSV columns that identify `trial`: by default, the fields of its setting."""
        return getattr(trial.setting, "_asdict", dict)()


def is_already_adversarial(result: Result) -> Tensor:
    """Return N booleans: whether each image succeeded with δ = 0."""
    return result.success & ~result.delta.flatten(1).any(1)


def format_success_count(*trials: Trial[Any]) -> str:
    """Return the successes and attacks summed over `trials`, as in "7 of 10"."""
    return f"{sum(trial.success_count for trial in trials)} of {sum(map(len, trials))}"


def describe_distance(trial: Trial[Any]) -> str:
    """Return the mean distance as a verb phrase, with the success count if any attack failed."""
    if not trial.success_count:
        return "fails"
    suffix = "" if trial.success.all() else f" on the {format_success_count(trial)} where it works"
    return f"needs {format_norm_value(trial.mean_distance, trial.first_result.norm)}{suffix}"


def format_trial_distance(trial: Trial[Any]) -> str:
    """Return the mean distance as a table cell, with the success count if any attack failed."""
    if not trial.success_count:
        return "fails"
    suffix = "" if trial.success.all() else f" ({format_success_count(trial)})"
    return format_mean_distance(trial) + suffix


def format_mean_distance(trial: Trial[Any]) -> str:
    """Return the mean distance of the successes with its unit, as in "L2 = 1.76"."""
    return format_distance(trial.mean_distance, trial.first_result.norm)


def _drop_failures(distances: Sequence[float]) -> list[float]:
    return [distance for distance in distances if not math.isnan(distance)]


def build_outcome_columns(distances: Sequence[float]) -> dict[str, object]:
    """Return the CSV columns that summarise `distances`, in which a failure is NaN."""
    successful = _drop_failures(distances)
    return {
        "attacks": len(distances),
        "successes": len(successful),
        "mean distance of successes": float(f"{fmean(successful):.6g}") if successful else None,
    }


def format_outcome_columns(distances: Sequence[float], norm: str, is_mean: bool) -> dict[str, str]:
    """Return the success count and the distance as table cells.

    Args:
        distances: one for each attack, NaN on failure.
        norm: a key of `NORM_NAMES`.
        is_mean: whether the heading of the distance column calls it a mean.
    """
    successful = _drop_failures(distances)
    heading = f"mean {NORM_NAMES[norm]} of successes" if is_mean else NORM_NAMES[norm]
    return {
        "success": f"{len(successful)} of {len(distances)}",
        heading: format_norm_value(fmean(successful) if successful else math.nan, norm),
    }


def add_reference_column(
    rows: TableRows, references: Sequence[ReferenceValue | None], norm: str
) -> TableRows:
    """Return `rows` with the paper's value for each, unless all `references` are None."""
    if not any(references):
        return rows
    return [
        row | {"the paper’s mean": format_reference(reference, norm)}
        for row, reference in zip(rows, references, strict=True)
    ]
