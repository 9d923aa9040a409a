"""Reading a mask: H×W booleans that are true for the pixels that an attack may change."""

import numpy as np
import torch
from torch import Tensor

from cw_core.data.input_format import InputFormat
from cw_core.engine.mask_text import decode_mask, is_mask_text
from cw_core.errors import InputError
lazy from cw_core.data.decoding import decode_image
lazy from cw_core.data.images import resize_and_crop


def read_mask(text_or_path: str, input_format: InputFormat) -> Tensor:
    """Return a non-empty mask from its text encoding or from the path of an image."""
    if is_mask_text(text_or_path):
        mask = decode_mask(text_or_path, input_format.shape[1:])
    else:
        mask = read_mask_image(text_or_path, input_format)
    if not mask.any():
        raise InputError(
            f"mask {text_or_path!r} allows no pixel. Make the pixels that may change light, "
            "or opaque on a transparent background."
        )
    return mask


def read_mask_image(source: str | bytes, input_format: InputFormat) -> Tensor:
    """Return the opaque pixels of an image with transparency, or else its light pixels.

    An image of another size is resized and cropped like the model's input.
    """
    image = decode_image(source).image
    has_transparency = image.mode == "RGBA" and np.asarray(image)[..., 3].min() == 0
    intensity = image.getchannel("A") if has_transparency else image.convert("L")
    threshold = np.asarray(intensity).max() / 2
    if intensity.size[::-1] != input_format.shape[1:]:
        intensity = resize_and_crop(intensity, input_format)
    return torch.from_numpy(np.asarray(intensity) > threshold)
