"""Downsample, colour and encode images and perturbations. Images and δ are C×H×W."""

import base64
import math

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, max_pool2d

from cw_core.data.images import convert_to_pixels, encode_png
from cw_core.display import colours
from cw_core.display.perturbation import compute_colour_limit, select_strongest_channel
from cw_core.report.plotting.chart import Panel

MAX_THUMBNAIL_SIDE = 120  # in pixels; it also limits the images of animation frames


def encode_data_uri(image: Tensor) -> str:
    png = encode_png(convert_to_pixels(image))
    return "data:image/png;base64," + base64.b64encode(png).decode()


def _get_downsampling_factor(image: Tensor) -> int:
    return math.ceil(max(image.shape[-2:]) / MAX_THUMBNAIL_SIDE)


def create_thumbnail(image: Tensor) -> Tensor:
    return avg_pool2d(image, _get_downsampling_factor(image), ceil_mode=True)


def downsample_by_max(plane: Tensor) -> Tensor:
    """Max-pool the H×W `plane` to thumbnail size, so that isolated pixels stay visible."""
    return max_pool2d(plane[None].float(), _get_downsampling_factor(plane), ceil_mode=True)[0]


def downsample_perturbation(delta: Tensor) -> Tensor:
    """Reduce `delta` to thumbnail size, as two channels: each block's maximum and minimum.

    A `delta` that is already small enough is returned unchanged.
    """
    if _get_downsampling_factor(delta) == 1:
        return delta
    plane = select_strongest_channel(delta)
    return torch.stack([downsample_by_max(plane), -downsample_by_max(-plane)])


def render_perturbation(delta: Tensor) -> Tensor:
    """Return an RGB thumbnail of `delta`, normalised and drawn on the diverging colour scale."""
    plane = select_strongest_channel(downsample_perturbation(delta))
    return apply_diverging_scale((255 * plane / compute_colour_limit(plane)).clamp(-1, 1))


def apply_diverging_scale(intensity: Tensor) -> Tensor:
    """Map H×W or …×1×H×W values in [−1, 1] to RGB on the diverging colour scale."""
    darker, unchanged, lighter = (
        torch.tensor(rgb).view(3, 1, 1) / 255
        for rgb in (colours.DARKER, colours.UNCHANGED, colours.LIGHTER)
    )
    return unchanged.lerp(torch.where(intensity > 0, lighter, darker), intensity.abs())


def add_png(panel: Panel, image: Tensor) -> int:
    """Add `image` to `panel` as a PNG, and return the index of its trace."""
    return panel.add_trace(type="image", source=encode_data_uri(image), hoverinfo="skip")
