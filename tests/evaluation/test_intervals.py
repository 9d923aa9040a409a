from math import nan

import pytest

from cw_core.evaluation.intervals import summarise_distances


def test_wilson_interval_matches_a_published_example():
    # Newcombe (1998), Table II: 81 of 263.
    interval = summarise_distances([1.0] * 81 + [nan] * 182).success_interval
    assert interval == pytest.approx((0.2553, 0.3662), abs=1e-4)


def test_t_interval_matches_the_tabulated_quantile():
    # Student's t for 4 degrees of freedom is 2.776.
    half_width = summarise_distances([1, 2, 3, 4, 5]).mean_half_width
    assert half_width == pytest.approx(2.776 * 0.5**0.5, abs=1e-3)
