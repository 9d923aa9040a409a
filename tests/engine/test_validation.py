"""An invalid argument raises InputError, which names the parameter and its value."""

import pytest
import torch

from cw_core import InputError, Paper, attack
from cw_core.engine.mask_text import encode_mask
from tests.engine.conftest import add_preprocessing


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (torch.ones(28, 28), "mask must hold booleans, 28×28.*got torch.float32"),
        (torch.ones(27, 28) > 0, r"mask must hold booleans, 28×28.*shape \(27, 28\)"),
        (["top"], "mask must hold booleans, 28×28.*got list"),
        ("top", "mask is truncated or corrupt, got 'top'"),
        (encode_mask(torch.eye(28) > 0)[:-4], "mask is truncated or corrupt"),
        (encode_mask(torch.eye(32) > 0), "mask is for 32×32 images, not 28×28"),
    ],
    ids=["dtype", "shape", "type", "invalid text", "truncated text", "text of another shape"],
)
def test_invalid_mask_is_rejected(mnist, digits, mask, message):
    with pytest.raises(InputError, match=message):
        attack(mnist, digits[:1], mask=mask)


def test_non_integer_is_rejected(mnist, digits):
    with pytest.raises(InputError, match=r"steps must be an integer.*got 10\.5"):
        Paper(steps=10.5)
    with pytest.raises(InputError, match="seed must be an integer, got None"):
        attack(mnist, digits[:1], seed=None)


def test_rounding_error_outside_the_unit_interval_is_clipped(mnist, digits):
    assert torch.equal(attack(mnist, digits[:1] - 3e-8, steps=1).original, digits[:1])
    with pytest.raises(InputError, match=r"lie in \[0, 1\], got values from -0\.001"):
        attack(mnist, digits[:1] - 1e-3)


def test_channels_last_images_are_rejected_with_the_transpose(mnist, digits):
    images = digits[:1].permute(0, 2, 3, 1)
    with pytest.raises(InputError, match=r"images\.permute\(0, 3, 1, 2\)"):
        attack(mnist, images)
    channels_last_model = add_preprocessing(mnist, lambda x: x.permute(0, 3, 1, 2))
    assert attack(channels_last_model, images, steps=40)
    with pytest.raises(InputError, match=r"x = x\.permute\(0, 2, 3, 1\)"):
        attack(channels_last_model, images, norm="l0")
