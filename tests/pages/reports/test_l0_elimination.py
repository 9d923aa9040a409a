"""The frames and sentences of the L0 attack's rounds."""

import re
from itertools import pairwise

import pytest
import torch

from cw_core import attack
from cw_core.engine.mask_text import encode_mask


@pytest.mark.slow
def test_l0_elimination_freezes_the_lowest_scores_over_many_rounds(open_page, mnist, digits):
    page = open_page("l0_elimination", "image=0&target=3")
    *frames, result_frame = page.viewers["elimination"]["frames"]
    counts = [int(re.search(r": (\d+) pixel", frame["position_label"])[1]) for frame in frames]
    assert len(counts) >= 20 and counts[0] == 784 and frames[-1]["is_failure"]
    assert f"784 pixels down to {counts[-2]}." in result_frame["summary"]
    for frame, (count, next_count) in zip(frames, pairwise(counts), strict=False):
        assert f"freezes the {count - next_count} with the lowest score" in frame["summary"]
        _, kept, frozen = frame["trace_updates"]["rounds"].values()
        assert max(frozen["y"]) <= min(kept["y"]) and max(kept["y"]) == 1
    assert isinstance(page.charts[0]["layout"]["xaxis"]["dtick"], int)
    image = torch.tensor(page.get_pixels("elimination", 3))[None] / 255
    assert mnist(image).argmax() == 3
    assert ((image - digits[:1]).abs() > 1e-3).sum() == counts[-2]


@pytest.mark.parametrize("image_name", ["0", "white"])
@pytest.mark.slow
def test_l0_frames_match_recorded_rounds(open_page, mnist, digits, image_name):
    page = open_page("l0_elimination", f"image={image_name}&target=3&view=attack")
    frames = page.viewers["elimination"]["frames"]
    result = attack(mnist, digits[:1] if image_name == "0" else torch.ones(1, 1, 28, 28), 3, "l0")
    rounds = result.trace[0].rounds
    assert frames[-1]["position_label"].startswith(f"result: {int(result.distance)} pixel")
    for index, (current, frame) in enumerate(zip(rounds, frames[:-1], strict=True)):
        assert ("Every pixel" in frame["summary"]) == bool(current.allowed.all())
        assert f"with {int(current.allowed.sum()):,} pixel" in frame["summary"]
        assert frame["is_failure"] == (not current.success)
        is_backtrack = any(r.success for r in rounds[:index]) and not rounds[index - 1].success
        assert ("resumes from" in frame["summary"]) == is_backtrack


def test_l0_elimination_counts_from_the_mask(open_page, digits):
    mask = digits[0, 0] == 0
    page = open_page("l0_elimination", f"image=0&target=3&view=attack&region={encode_mask(mask)}")
    assert page.parse_number_after("narrows the") == mask.sum()
    assert page.viewers["elimination"]["frames"][0]["summary"].startswith("Every pixel in the")
