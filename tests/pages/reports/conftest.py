"""`open_report` checks that a page's text, charts and CSV agree with its report.

The report in turn is checked against the query parameters, and against the model itself.
"""

import re
from urllib.parse import parse_qsl

import pytest
import torch

from cw_core import attack
from cw_core.display.quantities import format_norm_value
from cw_core.experiments import (
    comparison,
    design_choices,
    distillation,
    every_target,
    sweeps,
)
from cw_core.experiments.targets import get_source_class
from cw_core.report.formatting import format_list
from cw_core.report.views.c_and_kappa.sweeps import CSweepReport, KappaSweepReport
from cw_core.report.views.compare_attacks import SideBySideReport
from cw_core.report.views.distillation.attacks import (
    BaselinesReport,
    DistancesReport,
    TemperaturesReport,
)
from cw_core.report.views.every_target import TargetsReport
from cw_core.report.views.transfer.rates import TransferReport
from pages.shell import reports


def run_short_attack(*args, **kwargs):
    """Attack with few steps, since a page must also describe a weak attack correctly."""
    return attack(*args, **kwargs, steps=40)


@pytest.fixture
def open_report(open_page, load_cached_model, monkeypatch, reduced_experiments):
    """Return a function that opens a page, checks its report, and returns both."""
    rendered_reports, render_report = [], reports.render_report

    def record_and_render(report, *args):
        rendered_reports.append(report)
        render_report(report, *args)

    monkeypatch.setattr(reports, "render_report", record_and_render)
    for module in (comparison, design_choices, distillation, every_target, sweeps):
        monkeypatch.setattr(module, "attack", run_short_attack)

    def open_and_check(page_name, query):
        page = open_page(page_name, query)
        # Whether the page asks for confirmation depends on the machine's speed.
        if page.run_buttons and not rendered_reports:
            page.click_button("Run")
        page.assert_renders_without_errors()
        report = rendered_reports[-1]
        assert report.build_summary() in page.get_text()
        assert_results_are_valid(report, dict(parse_qsl(query)), load_cached_model)
        if not report.is_trivial:
            assert_failures_are_disclosed(report)
            assert_csv_matches_trials(report)
        return page, report

    return open_and_check


def assert_results_are_valid(report, params, load_model):
    for trial in report.trials:
        model_name = report.get_setting_columns(trial).get("network", report.context.model_name)
        model = load_model(model_name)
        assert len(trial) == (4 if "images" in params else 1)
        for result in trial.results:
            with torch.no_grad():
                logits = model(result.adversarial)
            if result.targets is None:
                source_classes = [get_source_class(result[i]) for i in range(len(result))]
                assert (logits.argmax(1) != torch.tensor(source_classes))[result.success].all()
                continue
            assert params.get("target") != "none"
            if params.get("target", "").isdecimal():
                assert (result.targets == int(params["target"])).all()
            assert (logits.argmax(1) == result.targets)[result.success].all()
            assert (-logits.topk(2).values.diff()[:, 0] >= result.kappa)[result.success].all()


def assert_failures_are_disclosed(report):
    summary = report.build_summary()
    assert all(int(k) <= int(n) for k, n in re.findall(r"(\d+) of (\d+)", summary))
    if all(trial.success.all() for trial in report.trials):
        assert "fail" not in summary
        return
    disclosures = list_expected_disclosures(report)
    assert disclosures
    for disclosure in disclosures:
        assert disclosure in summary


def format_successes(*trials):
    success = torch.cat([trial.success for trial in trials])
    return f"{int(success.sum())} of {len(success)}"


def list_expected_disclosures(report):
    """Return the phrases, with their exact counts, in which `report` must state its failures."""
    trials = report.trials
    failing_trials = [trial for trial in trials if not trial.success.all()]
    match report:
        case KappaSweepReport() | CSweepReport():
            return list_sweep_disclosures(report, failing_trials)
        case SideBySideReport():
            return [
                f"{report.format_setting(trial.setting)} needs "
                f"{format_norm_value(trial.mean_distance, trial.first_result.norm)}"
                f" on the {format_successes(trial)} where it works"
                if trial.success.any()
                else f"{report.format_setting(trial.setting)} fails"
                for trial in failing_trials
            ]
        case TargetsReport():
            return [f", {format_successes(*trials)} attacks reach their target"]
        case TransferReport() if not any(trial.success.any() for trial in trials):
            return [f"no attack on {report.context.model_name} succeeds"]
        case TransferReport() if report.is_single_image:
            values = [f"{trial.setting:g}" for trial in failing_trials]
            return [f"fails to reach κ = {format_list(values)}."]
        case TransferReport():
            counts = [f"{format_successes(t)} at κ = {t.setting:g}" for t in failing_trials]
            return [f"Only attacks that reach their κ count: {format_list(counts)}."]
        case BaselinesReport():
            return list_baseline_disclosures(report)
        case TemperaturesReport():
            return [
                f"{name} succeeds in "
                + format_successes(*(trial for trial in trials if trial.setting.attack == name))
                for name in ("C&W", "JSMA-F", "FGSM")
            ]
        case DistancesReport():
            return [f", {format_successes(*trials)} C&W attacks succeed."]
    pytest.fail(f"No expected disclosure is defined for {type(report).__name__}.")


def list_sweep_disclosures(report, failing_trials):
    parameter = "κ" if isinstance(report, KappaSweepReport) else "c"
    disclosures = []
    if partial_trials := [trial for trial in failing_trials if trial.success.any()]:
        counts = [f"{format_successes(t)} at {parameter} = {t.setting:g}" for t in partial_trials]
        disclosures.append(f"succeeds on only {format_list(counts)}.")
    if values := [f"{trial.setting:g}" for trial in failing_trials if not trial.success.any()]:
        scope = "" if report.is_single_image else " on every image"
        disclosures.append(f"fails{scope} at {parameter} = {format_list(values)}.")
    return disclosures


def list_baseline_disclosures(report):
    cw_trials = [trial for trial in report.trials if trial.setting.attack == comparison.CW_NAME]
    success_counts = dict.fromkeys(distillation.GRADIENT_SOURCES, 0)
    attack_counts = dict.fromkeys(distillation.GRADIENT_SOURCES, 0)
    for trial in report.trials:
        if trial.setting.attack != comparison.CW_NAME:
            success_count = int(trial.success.sum()) - report.count_outliers(trial)
            success_counts[trial.setting.route] += success_count
            attack_counts[trial.setting.route] += len(trial)
    return [
        f", {success_counts['softmax']} of {attack_counts['softmax']} earlier attacks",
        f", {success_counts['divided']} once its logits are divided",
        f"and {success_counts['logits']} on the logits",
        f"C&W succeeds in {format_successes(*cw_trials)}.",
    ]


def assert_csv_matches_trials(report):
    rows = report.build_csv_rows()
    for row in rows:
        assert row["norm"] and row["network"] and list(row) == list(rows[0])
        assert (row["mean distance of successes"] is None) == (row["successes"] == 0)
        assert all(value == float(f"{value:.6g}") for value in row.values() if type(value) is float)
    if len(rows) == len(report.trials):
        assert [row["successes"] for row in rows] == [t.success.sum() for t in report.trials]
