"""The Attack page's chart of the descent."""

import pytest


@pytest.mark.parametrize(("norm", "expected_labels"), [("l2", ["c"]), ("l0", []), ("linf", ["τ"])])
def test_descent_chart_shows_only_the_parameter_of_its_norm(open_page, norm, expected_labels):
    layout = open_page("attack", f"image=0&target=3&norm={norm}").charts[0]["layout"]
    labels = [axis["title"]["text"] for name, axis in layout.items() if name.startswith("yaxis")]
    assert labels[2:] == expected_labels
