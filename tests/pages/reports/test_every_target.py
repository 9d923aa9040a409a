"""The best, average and worst case, and the grid of sources by targets."""

from cw_core import attack
from cw_core.experiments import (
    every_target,
)
from cw_core.report.views.every_target import describe_target_grid


def test_cases_count_only_attacks_that_reach_kappa(open_report):
    page, report = open_report("every_target", "model=mnist-robust&image=0&kappa=15")
    success_count = sum(trial.success_count for trial in report.trials)
    assert 0 < success_count < 9
    assert [page.table[case][0] for case in ("best", "average", "worst")] == [
        "1 of 1",
        f"{success_count} of 9",
        "0 of 1",
    ]
    expected_text = f"{success_count} of 9 attacks reach their target with a margin of κ = 15"
    assert expected_text in page.get_text()
    assert f"for {success_count} of these 9 images with a margin" in describe_target_grid(
        report.results
    )


def test_row_of_the_grid_is_shared_with_the_selected_image(open_page, mnist, monkeypatch):
    batches = []

    def record_attack(model, images, *args, on_step=None):
        batches.append(images)
        return attack(model, images, *args, steps=2, on_step=on_step)

    monkeypatch.setattr(every_target, "attack", record_attack)
    page = open_page("every_target", "image=0")
    assert "of these 120 images" in page.get_text()
    assert [len(batch) for batch in batches] == [10] * 12
