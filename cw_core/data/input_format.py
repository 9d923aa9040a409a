"""A model's input shape and preprocessing settings."""

from collections.abc import Callable
from dataclasses import dataclass

lazy from PIL import Image

INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "lanczos", "box", "hamming")

type ImageTransform = Callable[[Image.Image], Image.Image]


@dataclass(frozen=True)
class InputFormat:
    """The settings with which an image of another size is resized and centre-cropped to `shape`."""

    shape: tuple[int, int, int]  # channels, height, width
    is_digit: bool = False  # the model expects a digit normalised like MNIST's
    resize: int | tuple[int, int] | None = None  # shorter side, (H, W), or None to cover `shape`
    interpolation: str = "lanczos"
    crop: str = "round"  # a fractional crop offset: torchvision rounds it, transformers floors it
    transform: ImageTransform | None = None  # a library's own; it replaces the three settings above
