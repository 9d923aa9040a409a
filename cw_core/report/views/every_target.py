"""Attacks on one image with every target class, and the grid of sources by targets."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cw_core.display import colours
from cw_core.display.quantities import format_count, format_distance
from cw_core.engine.result import Result
from cw_core.evaluation.cases import (
    Case,
    compute_case_distances,
    has_few_classes,
    select_example_targets,
)
from cw_core.experiments.comparison import CW_NAME
from cw_core.experiments.targets import get_source_and_target
from cw_core.report import paper_results
from cw_core.report.formatting import TableRows
from cw_core.report.plotting.chart import Figure, format_coloured_text
from cw_core.report.plotting.galleries import (
    build_image_grid,
    build_image_strip,
    format_outcome_label,
    wrap_label,
)
from cw_core.report.trial_report import (
    TrialReport,
    add_reference_column,
    build_outcome_columns,
    format_outcome_columns,
    format_success_count,
)

_CASE_LABELS = {"best": "easiest", "average": "typical", "worst": "hardest"}


class TargetsReport(TrialReport[int]):
    """One trial for each target, summarised as the paper's best, average and worst case."""

    @property
    def distances(self) -> Tensor:
        """The images×targets matrix of distances, with NaN for a failure."""
        return torch.stack([trial.distance for trial in self.trials], 1)

    @property
    def case_distances(self) -> dict[Case, Tensor]:
        return compute_case_distances(self.distances)

    def describe_finding(self) -> str:
        result = self.trials[0].first_result
        best, _, worst = (
            format_distance(float(distances.nanmean()), result.norm)
            for distances in self.case_distances.values()
        )
        kappa_text = _describe_kappa(result)
        mean_text = "" if self.is_single_image else " on average"
        if all(trial.success.all() for trial in self.trials):
            return (
                f"the attack reaches all {len(self.trials)} targets{kappa_text}. The easiest needs "
                f"{best}{mean_text}, and the hardest {worst}."
            )
        finding = f"{format_success_count(*self.trials)} attacks reach their target{kappa_text}."
        finding += _describe_insufficient_margins(self.results)
        if self.case_distances["best"].isfinite().all():
            finding += f" The easiest needs {best}{mean_text}."
        return finding

    def build_notes(self) -> list[str]:
        return [
            "As in the paper, an image’s best case is its easiest target, its worst case the "
            "hardest, and its average case the mean over the targets."
        ]

    def build_figures(self) -> list[Figure]:
        if not self.is_single_image:
            return []
        results = [trial.first_result for trial in self.trials]
        example_targets = select_example_targets(self.distances[0])
        case_labels = {index: _CASE_LABELS[case] for case, index in example_targets.items()}
        names = [f"“{self.context.class_names[get_source_and_target(r)[1]]}”" for r in results]
        titles = [format_coloured_text(wrap_label(name, 12), colours.TARGET) for name in names]
        captions = [
            f"{format_outcome_label(result)}<br><b>{case_labels.get(index, '')}</b>"
            for index, result in enumerate(results)
        ]
        return [build_image_strip(results, titles, captions)]

    def build_table(self) -> TableRows:
        result = self.trials[0].first_result
        rows = [
            {"case": case} | format_outcome_columns(distances.tolist(), result.norm, is_mean=True)
            for case, distances in self.case_distances.items()
        ]
        if not has_few_classes(len(self.context.class_names)):  # the paper has other cases there
            return rows
        references = [
            paper_results.get_comparable_reference(self.context.model_name, CW_NAME, result, case)
            for case in self.case_distances
        ]
        return add_reference_column(rows, references, result.norm)

    def build_csv_rows(self) -> list[dict[str, object]]:
        return [
            self.get_common_columns(self.trials[0])
            | {"case": case}
            | build_outcome_columns(distances.tolist())
            for case, distances in self.case_distances.items()
        ]


def describe_target_grid(rows: Sequence[Result]) -> str:
    """State how many attacks of the grid succeed.

    Args:
        rows: for each source image, a batched result with one attack for each target.
    """
    success_count, cell_count = sum(int(row.success.sum()) for row in rows), sum(map(len, rows))
    return (
        f"The network predicts the column’s class for {success_count} of these "
        f"{format_count(cell_count, 'image')}{_describe_kappa(rows[0])}."
        f"{_describe_insufficient_margins(rows)}"
        + ("" if success_count == cell_count else " A cross marks each failure.")
    )


def plot_target_grid(
    rows: Sequence[Result], source_names: Sequence[str], class_names: Sequence[str]
) -> Figure:
    """Plot x′ for each source image and target class.

    Args:
        rows: for each source image, a batched result with one attack for each target.
        source_names: the label of each row.
    """
    results = [[row[i] for i in range(len(row))] for row in rows]
    row_labels = [wrap_label(name, 14) for name in source_names]
    column_labels = [wrap_label(class_names[get_source_and_target(r)[1]], 12) for r in results[0]]
    return build_image_grid(results, row_labels, column_labels, ("source image", "target class"))


def _describe_kappa(result: Result) -> str:
    """Return a phrase that names the required margin, or "" if κ is 0."""
    kappa = float(result.kappa[0])
    return f" with a margin of κ = {kappa:g}" if kappa else ""


def _describe_insufficient_margins(results: Sequence[Result]) -> str:
    """State how many failed attacks reach the target class with a margin below κ, if any do."""
    count = sum(int((~result.success & (result.margin > 0)).sum()) for result in results)
    return f" Of the rest, {count} reach the class with a smaller margin." if count else ""
