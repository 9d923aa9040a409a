"""Adapters that call a user's defence, whether it is written for torch, NumPy or Pillow."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate
lazy from PIL import Image

from cw_core.engine.gradients.bpda import attach_surrogate_gradient
from cw_core.engine.problem import convert_to_uint8
from cw_core.errors import InputError

type DefenceFunction = Callable[..., Any]


def apply_defence(function: DefenceFunction, images: Tensor) -> Tensor:
    """Return `function` of the N×C×H×W `images`, by the first calling convention that works.

    If the output has no gradient, it gets that of the identity as a surrogate, for BPDA.
    """
    detached = images.detach().cpu()
    # Only a tensor is passed as a whole batch, since SciPy would filter across the batch axis.
    adapters: tuple[Callable[[], Tensor], ...] = (
        lambda: _validate_batch(function(images.clone())),
        lambda: _validate_batch(function(detached.clone())),
        lambda: _concatenate_outputs(
            [function(image.float().numpy().copy()) for image in detached.split(1)]
        ),
        lambda: _concatenate_outputs([function(image.clone()) for image in detached.split(1)]),
        lambda: _concatenate_outputs([function(image.clone())[None] for image in detached]),
        lambda: apply_to_pillow_images(function, detached),
    )
    errors = []
    for adapter in adapters:
        try:
            output = adapter()
            break
        except Exception as error:  # `function` is the user's code, and can raise anything
            errors.append(error)
    else:
        raise InputError(
            "The defence must take and return an N×C×H×W tensor or array, a C×H×W tensor, or a "
            f"Pillow image. On a tensor: {errors[1]} On an array: {errors[2]} On a Pillow image: "
            f"{errors[-1]}"
        ) from errors[1]
    output = (output / 255 if output.dtype == torch.uint8 else output).to(images)
    if output.requires_grad:
        return output
    # If the defence resizes the images, the surrogate is that resizing.
    return attach_surrogate_gradient(output, interpolate(images, output.shape[2:], mode="area"))


def apply_to_pillow_images(function: DefenceFunction, images: Tensor) -> Tensor:
    """Call `function` on each of the N×C×H×W `images` as a Pillow image.

    Return an N×C×H×W batch, which is uint8 if `function` returns Pillow images.
    """

    def process_image(image: Image.Image) -> Any:
        output = function(image)
        if isinstance(output, Tensor):  # C×H×W, as from ToTensor
            return output[None]
        output = output.convert(image.mode) if isinstance(output, Image.Image) else output
        return np.atleast_3d(np.asarray(output)).transpose(2, 0, 1)[None]

    pixels = convert_to_uint8(images.detach().float().clamp(0, 1)).permute(0, 2, 3, 1).squeeze(3)
    arrays = pixels.cpu().numpy()
    return _concatenate_outputs([process_image(Image.fromarray(array)) for array in arrays])


def _concatenate_outputs(outputs: list[Any]) -> Tensor:
    tensors = [
        output if isinstance(output, Tensor) else torch.from_numpy(np.array(output))
        for output in outputs
    ]
    return _validate_batch(torch.cat(tensors))


def _validate_batch(output: object) -> Tensor:
    if not isinstance(output, Tensor) or output.ndim != 4:
        shape = tuple(getattr(output, "shape", ()))
        raise ValueError(f"it returned {type(output).__name__} with shape {shape}.")
    return output
