from math import nan

import torch

from cw_core.evaluation.cases import compute_case_distances, select_example_targets
from cw_core.evaluation.intervals import summarise_distances


def test_failed_target_fails_the_worst_case_and_one_attack_of_the_average():
    by_case = compute_case_distances(torch.tensor([[1, 2, 6], [nan, 4, 3], [nan, nan, nan]]))
    best, average, worst = (summarise_distances(values.tolist()) for values in by_case.values())
    assert (best.success_count, best.attack_count, best.mean_distance) == (2, 3, 2)
    assert (average.success_count, average.attack_count, average.mean_distance) == (5, 9, 3.2)
    assert (worst.success_count, worst.attack_count, worst.mean_distance) == (1, 3, 6)


def test_example_target_is_selected_for_each_case():
    expected = {"best": 2, "average": 0, "worst": 1}
    assert select_example_targets(torch.tensor([2, nan, 1, 6])) == expected
    assert select_example_targets(torch.tensor([nan, nan])) == {}
