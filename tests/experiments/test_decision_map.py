"""The decision regions on a plane through x and x′."""

import pytest

from cw_core import attack
from cw_core.experiments.decision_map import compute_decision_map


def test_x_and_both_adversarial_examples_lie_in_their_decision_regions(mnist, digits):
    first_result, second_result = attack(mnist, digits[:1], 3), attack(mnist, digits[:1], 9)
    decision_map = compute_decision_map(mnist, first_result, second_result)
    parallel, orthogonal = decision_map.image_coordinates.T.tolist()
    rows = [decision_map.orthogonal_coordinates.tolist().index(value) for value in orthogonal]
    columns = [decision_map.parallel_coordinates.tolist().index(value) for value in parallel]
    assert decision_map.logits.argmax(0)[rows, columns].tolist() == [7, 3, 9]
    expected_distance = pytest.approx(float(second_result.distance), rel=1e-4)
    assert decision_map.image_coordinates[2].norm() == expected_distance
