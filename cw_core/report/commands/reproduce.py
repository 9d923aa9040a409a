"""The tables of `cw-explorer reproduce`, which show each measurement beside the paper's value."""

import math
from collections.abc import Sequence
from statistics import fmean

from cw_core.display.quantities import NORM_NAMES, format_number, format_percent
from cw_core.evaluation.cases import CASES
from cw_core.evaluation.intervals import summarise_distances
from cw_core.evaluation.paper_tables import (
    OBJECTIVES_MODEL_NAME,
    DistanceMeasurement,
    LinearityMeasurement,
    TemperatureMeasurement,
    TransferMeasurement,
)
from cw_core.experiments.design_choices import VariantSetting
from cw_core.experiments.trials import Trial
from cw_core.report import paper_results
from cw_core.report.formatting import TableRows, format_reference
from cw_core.report.trial_report import ReportContext, format_success_count
from cw_core.report.views.design_choices import VariantsReport


def build_distance_table(measurements: Sequence[DistanceMeasurement]) -> TableRows:
    return [
        {
            "norm": NORM_NAMES[measurement.norm],
            "attack": measurement.attack_name,
            "images": f"{len(measurement.distances['best']):,}",
        }
        | {case: _format_distance_cell(measurement, case) for case in CASES}
        for measurement in measurements
    ]


def _format_distance_cell(measurement: DistanceMeasurement, case: str) -> str:
    """Format the mean distance, C&W's mean over the same successes, and the paper's value."""
    model_name, attack_name, norm, distances, cw_distances = measurement
    if case not in distances:
        return ""
    summary = summarise_distances(distances[case])
    parts = ["never succeeds"]
    if summary.success_count:
        rate = f" ({format_percent(summary.success_rate)})" if summary.success_rate < 1 else ""
        parts = [f"**{format_number(summary.mean_distance)}**{rate}"]
        if cw_distances:
            pairs = zip(cw_distances[case], distances[case], strict=False)
            paired = [cw_distance for cw_distance, distance in pairs if not math.isnan(distance)]
            parts.append(f"C&W: {format_number(fmean(paired))}")
    if reference := paper_results.get_reference(model_name, attack_name, norm, case):
        parts.append(f"paper: {format_reference(reference)}")
    return "; ".join(parts)


def build_objectives_table(trials: list[Trial[VariantSetting]]) -> TableRows:
    return VariantsReport(trials, ReportContext(OBJECTIVES_MODEL_NAME, (), "")).build_table()


def build_linearity_table(measurements: Sequence[LinearityMeasurement]) -> TableRows:
    return [
        {
            "network": model_name,
            "mean r": f"{fmean(pearson_r):.3f}",
            "lowest r": f"{min(pearson_r):.3f}",
            "r above 0.9": format_percent(fmean(r > 0.9 for r in pearson_r)),
        }
        for model_name, pearson_r in measurements
    ]


def build_temperature_table(measurements: Sequence[TemperatureMeasurement]) -> TableRows:
    rows = []
    for temperature, cw_success_rate, cw_mean_distance, baseline_rates in measurements:
        paper_rate = paper_results.BASELINE_SUCCESS_BY_TEMPERATURE.get(temperature)
        rows.append(
            {
                "T": str(temperature),
                "C&W success": format_percent(cw_success_rate),
                "C&W L2": format_number(cw_mean_distance),
            }
            | {f"{name} success": format_percent(rate) for name, rate in baseline_rates.items()}
            | {"the paper’s earlier attack": format_percent(paper_rate) if paper_rate else ""}
        )
    return rows


def build_transfer_table(measurements: Sequence[TransferMeasurement]) -> TableRows:
    """Return one row per victim and κ. Each κ must be in `paper_results.TRANSFER_KAPPAS`."""
    rows = []
    for victim_name, trial, transfer in measurements:
        row = {
            "to": victim_name,
            "κ": str(trial.setting),
            "reached": format_success_count(trial),
            "L2": format_number(trial.mean_distance),
        }
        kappa_index = paper_results.TRANSFER_KAPPAS.index(trial.setting)
        criteria = {"targeted": transfer.predicts_target, "untargeted": transfer.changes_prediction}
        for criterion, is_transferred in criteria.items():
            rates = is_transferred[transfer.is_eligible].float().mean(0).tolist()
            attack_rate, scaled_rate, noise_rate = (
                format_percent(rate) if transfer.is_eligible.any() else "–" for rate in rates
            )
            paper_rate = format_percent(paper_results.TRANSFER[victim_name, criterion][kappa_index])
            row[criterion] = f"{attack_rate}; paper: {paper_rate}"
            row[f"scaled up / noise, {criterion}"] = f"{scaled_rate} / {noise_rate}"
        rows.append(row)
    return rows
