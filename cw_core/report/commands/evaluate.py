"""The table and the notes that `cw-explorer evaluate` prints."""

from collections.abc import Mapping

from cw_core.data.samples import Samples
from cw_core.display.quantities import format_count, format_number, format_with_interval
from cw_core.evaluation.intervals import summarise_distances
from cw_core.evaluation.setup import EvaluationCounts
from cw_core.report.formatting import TableRows


def build_evaluation_table(distances_by_case: Mapping[str, list[float]]) -> TableRows:
    rows = []
    for case, distances in distances_by_case.items():
        summary = summarise_distances(distances)
        success = format_with_interval(summary.success_rate, summary.success_interval)
        mean, half_width = map(format_number, (summary.mean_distance, summary.mean_half_width))
        rows.append(
            {
                "case": case,
                "images": str(summary.attack_count),
                "success (95% interval)": success,
                "mean distance (95% interval)": f"{mean} ± {half_width}",
            }
        )
    return rows


def describe_counts(counts: EvaluationCounts, samples: Samples) -> list[str]:
    """Return sentences on the skipped and misclassified images, and on gradient masking."""
    unreadable_count = len(counts.read_errors)
    totals = (
        f"Of {format_count(counts.image_count + unreadable_count, 'image')}: "
        f"{counts.unlabelled_count:,} unlabelled, {unreadable_count:,} unreadable, "
        f"{counts.misclassified_count:,} already misclassified."
    )
    return [totals, *samples.notes, *counts.read_errors, *filter(None, counts.obstacles)]
