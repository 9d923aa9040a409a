import re

import pytest
import torch
from PIL import Image, ImageDraw

from cw_core import InputError
from cw_core.data.input_format import InputFormat
from cw_core.data.masks import read_mask_image
from cw_core.engine.mask_text import decode_mask, encode_mask
from tests.data.test_images import encode_image


@pytest.mark.parametrize("shape", [(1, 1), (28, 28), (5, 13), (299, 299)])
@pytest.mark.parametrize("density", [0, 0.3, 1])
def test_mask_text_round_trips_and_needs_no_quoting(shape, density):
    mask = torch.rand(shape, generator=torch.Generator().manual_seed(0)) < density
    text = encode_mask(mask)
    assert re.fullmatch(r"[0-9][A-Za-z0-9_-]+", text)
    assert torch.equal(decode_mask(text, shape), mask)


def test_contiguous_mask_has_a_short_encoding():
    disc = (torch.arange(224)[:, None] - 100) ** 2 + (torch.arange(224) - 90) ** 2 < 60**2
    assert len(encode_mask(disc)) < 400


def test_truncated_text_and_wrong_shape_are_rejected():
    text = encode_mask(torch.eye(28).bool())
    for length in range(len(text)):
        with pytest.raises(InputError, match="truncated"):
            decode_mask(text[:length], (28, 28))
    with pytest.raises(InputError, match="28×28 images, not 32×32"):
        decode_mask(text, (32, 32))


@pytest.mark.parametrize("scale", [1, 10])
@pytest.mark.parametrize(
    ("mode", "background", "foreground"),
    [("L", 0, 255), ("L", 0, 1), ("1", 0, 1), ("RGB", "black", "red"), ("RGBA", 0, "black")],
)
def test_mask_image_selects_the_foreground(mode, background, foreground, scale):
    image = Image.new(mode, (32 * scale, 32 * scale), background)
    ImageDraw.Draw(image).rectangle([0, 0, 32 * scale, 8 * scale - 1], foreground)
    mask = read_mask_image(encode_image(image), InputFormat((3, 32, 32)))
    assert mask[:8].all() and not mask[8:].any()
