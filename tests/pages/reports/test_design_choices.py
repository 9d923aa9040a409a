"""The comparisons of optimisers and of L∞ penalties."""

import pytest
import torch

from cw_core.display.quantities import format_number


def test_optimisers_are_reported_equal_only_within_tolerance(open_report, short_lecture_config):
    page, report = open_report("design_choices", "model=cifar10&image=0&target=3&view=optimisers")
    distances = torch.cat([trial.distance for trial in report.trials[:3]])
    assert ("about equally" in page.get_text()) == bool(distances.max() < 1.15 * distances.min())


@pytest.mark.slow
def test_penalty_summary_states_final_value_of_each_curve(open_report, short_lecture_config):
    page, report = open_report("design_choices", "target=3&view=linf")
    for index, trial in enumerate(report.trials):
        assert f"{format_number(float(page.get_curve(2 * index)[-1]))}/255" in page.get_text("note")
        expected_text = f"{255 * trial.mean_distance:.0f}/255" if trial.success_count else "fails"
        assert expected_text in page.get_text()
