"""The built-in defences, which are selected by name. Each maps N×C×H×W to N×C×H×W in [0, 1]."""

import io
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, interpolate, pad
lazy from PIL import Image
lazy from torchvision.transforms.v2.functional import gaussian_blur, gaussian_noise  # slow import

from cw_core.defences.adapters import apply_to_pillow_images
from cw_core.engine.gradients.bpda import attach_surrogate_gradient
from cw_core.errors import InputError

LUMA_WEIGHTS = (0.299, 0.587, 0.114)


def compress_jpeg(images: Tensor, quality: float) -> Tensor:
    """Encode and decode `images` with Pillow, since torchvision's codecs are deprecated."""

    def compress_image(image: Image.Image) -> Image.Image:
        image.save(buffer := io.BytesIO(), "JPEG", quality=int(quality))
        return Image.open(buffer)

    pixels = apply_to_pillow_images(compress_image, images)
    return attach_surrogate_gradient((pixels / 255).to(images), _subsample_chroma(images))


def _subsample_chroma(images: Tensor) -> Tensor:
    """Return `images` with chroma at half resolution, which is JPEG without its quantisation."""
    if images.shape[1] == 1:
        return images
    luma = (images * images.new_tensor(LUMA_WEIGHTS).view(3, 1, 1)).sum(1, keepdim=True)
    chroma = avg_pool2d(images - luma, 2, ceil_mode=True)
    return luma + interpolate(chroma, images.shape[2:], mode="bilinear")


def reduce_bit_depth(images: Tensor, bit_count: float) -> Tensor:
    max_level = 2**bit_count - 1
    return torch.round(images * max_level) / max_level


def apply_median_filter(images: Tensor, window_size: float) -> Tensor:
    window_size = int(window_size)
    padded = pad(images, [window_size // 2] * 4, mode="replicate")
    windows = padded.unfold(2, window_size, 1).unfold(3, window_size, 1).flatten(4)
    # On a uniform background, the median's own gradient goes to one of many tied neighbours.
    return attach_surrogate_gradient(windows.median(4).values, avg_pool2d(padded, window_size, 1))


def apply_gaussian_blur(images: Tensor, sigma: float) -> Tensor:
    radius = min(math.ceil(3 * sigma), min(images.shape[2:]) - 1)
    return gaussian_blur(images, [2 * radius + 1] * 2, [float(sigma)])  # type: ignore[no-any-return]


def add_gaussian_noise(images: Tensor, sigma: float) -> Tensor:
    return gaussian_noise(images, sigma=sigma)  # type: ignore[no-any-return]


class DefenceSpec(NamedTuple):
    """A built-in defence, and the valid range of its strength parameter."""

    apply: Callable[[Tensor, float], Tensor]
    strength_label: str
    default: float
    minimum: float
    maximum: float
    step: int | None = None  # between valid strengths; None if the range is continuous


DEFENCES = {
    "jpeg": DefenceSpec(compress_jpeg, "quality", 50, 1, 100, step=1),
    "bits": DefenceSpec(reduce_bit_depth, "number of bits", 3, 1, 8, step=1),
    "median": DefenceSpec(apply_median_filter, "window size", 3, 3, 9, step=2),
    "blur": DefenceSpec(apply_gaussian_blur, "standard deviation in pixels", 1, 0.1, 10),
    "noise": DefenceSpec(add_gaussian_noise, "standard deviation", 0.2, 0.001, 2),
}


class NamedDefence(nn.Module):
    """The defence `DEFENCES[name]` at one strength."""

    def __init__(self, name: str, strength: float) -> None:
        super().__init__()
        self.name, self.strength = name, strength

    def forward(self, images: Tensor) -> Tensor:
        return DEFENCES[self.name].apply(images, self.strength)

    def extra_repr(self) -> str:
        return f"{self.name}:{self.strength:g}"


def parse_defence(text: str) -> NamedDefence:
    """Return the defence for `text`, which is NAME or NAME:STRENGTH, or raise InputError."""
    name, colon, strength_text = (part.strip() for part in text.lower().partition(":"))
    if name not in DEFENCES:
        examples = ", ".join(f"{name}:{spec.default:g}" for name, spec in DEFENCES.items())
        raise InputError(f"Unknown defence {text!r}. Choose from: {examples}.")
    spec = DEFENCES[name]
    try:
        strength = float(strength_text) if colon else spec.default
    except ValueError:
        strength = math.nan
    is_between_steps = spec.step and (strength - spec.minimum) % spec.step
    if not spec.minimum <= strength <= spec.maximum or is_between_steps:
        expected = {None: "a number", 1: "an integer", 2: "an odd integer"}[spec.step]
        raise InputError(
            f"In the defence {text!r}, the {spec.strength_label} must be {expected} "
            f"from {spec.minimum:g} to {spec.maximum:g}, got {strength_text!r}."
        )
    return NamedDefence(name, strength)
