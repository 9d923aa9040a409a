"""Preprocessing images for a hub model with its library's own code."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from PIL import Image
from torch import Tensor

from cw_core.errors import InputError

# The libraries resize before they crop, which needs gigabytes for a very long image.
MAX_ASPECT_RATIO = 32

type Preprocessor = Callable[[Image.Image], Tensor]  # returns the network's C×H×W input


@dataclass(frozen=True)
class LibraryTransform:
    """Resizes and crops an image, by applying `preprocess` and inverting its normalisation."""

    repository: str  # identifies the transform
    preprocess: Preprocessor = field(compare=False, repr=False)
    input_size: tuple[int, ...]  # channels, height, width
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __call__(self, image: Image.Image) -> Image.Image:
        width, height = (min(side, MAX_ASPECT_RATIO * min(image.size)) for side in image.size)
        left, top = (image.width - width) // 2, (image.height - height) // 2
        cropped = image.crop((left, top, left + width, top + height))
        try:
            values = self.preprocess(cropped.convert("L" if self.input_size[0] == 1 else "RGB"))
        except (ValueError, RuntimeError) as error:
            raise InputError(
                f"{self.repository} cannot preprocess an image of {width}×{height} pixels: {error}"
            ) from error
        if values.shape != self.input_size:
            raise InputError(
                f"{self.repository} has no fixed input size: it gives {list(values.shape)} for "
                f"this image. Resize the image to {self.input_size[2]}×{self.input_size[1]}."
            )
        pixels = values.permute(1, 2, 0) * torch.tensor(self.std) + torch.tensor(self.mean)
        array = (255 * pixels).round().clamp(0, 255).byte().squeeze(2).numpy()
        return Image.fromarray(array).convert(image.mode)


def measure_transform(repository: str, preprocess: Preprocessor, mode: str) -> LibraryTransform:
    """Infer the input size, mean and std of `preprocess` from black, white and red images.

    Args:
        repository: OWNER/REPOSITORY@COMMIT.
        preprocess: the library's complete preprocessing.
        mode: "L" or "RGB".
    """
    images = [Image.new(mode, (400, 300), colour) for colour in ("black", "white", "red")]
    values = torch.stack([preprocess(image) for image in images]).double()
    _, _, height, width = values.shape
    black, white, red = values[:, :, height // 2, width // 2]  # the border may be padding
    if mode == "RGB" and not torch.allclose(red[0], white[0], atol=1e-4):
        raise InputError(f"{repository} reorders the colour channels, so it needs a custom card.")
    std = 1 / (white - black)
    mean_values, std_values = (tuple(x.round(decimals=6).tolist()) for x in (-black * std, std))
    return LibraryTransform(
        repository, preprocess, tuple(values.shape[1:]), mean_values, std_values
    )
