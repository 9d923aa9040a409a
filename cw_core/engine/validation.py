"""Validation of an attack's arguments. Each function returns a normalised value or raises."""

import math
import reprlib
from collections.abc import Sequence
from numbers import Integral

import numpy as np
import torch
from torch import Tensor

from cw_core.engine.mask_text import decode_mask
from cw_core.engine.problem import quantize_to_8_bit
from cw_core.errors import InputError

type Numbers = float | Sequence[float] | Tensor
type Images = Tensor | np.ndarray
type Targets = int | Sequence[int] | Tensor | np.ndarray | None
type Mask = Tensor | np.ndarray | str | None
RANGE_TOLERANCE = 1e-5  # values this far outside [0, 1] are rounding errors, and are clipped


def validate_images(images: Images, quantize: bool = True) -> Tensor:
    """Return N×C×H×W `images` in float32 on the CPU, and on the 8-bit grid if `quantize`.

    They may be floats in [0, 1] or bytes, in a tensor or a NumPy array.
    """
    if isinstance(images, np.ndarray) and images.dtype.kind in "fiub":
        images = torch.from_numpy(images.astype(images.dtype.newbyteorder("="), order="C"))
    if not isinstance(images, Tensor) or images.ndim != 4 or not images.numel():
        shape = tuple(getattr(images, "shape", ()))
        hint = " Add the missing axis, as with images[None] or images[:, None]." * (len(shape) == 3)
        raise InputError(
            "images must be a non-empty tensor or array of shape N×C×H×W, "
            f"got {type(images).__name__} of shape {shape}.{hint}"
        )
    if images.dtype == torch.uint8:
        images = images.cpu().float() / 255
    if not images.is_floating_point():
        raise InputError(
            f"images must be floats in [0, 1] or uint8, got {images.dtype}; divide by 255."
        )
    minimum, maximum = (float(bound) for bound in images.detach().aminmax())
    if not math.isfinite(minimum + maximum):
        raise InputError(f"images must be finite, got values from {minimum} to {maximum}.")
    if minimum < -RANGE_TOLERANCE or maximum > 1 + RANGE_TOLERANCE:
        raise InputError(
            f"images must lie in [0, 1], got values from {minimum:.6g} to {maximum:.6g}. "
            "Put any normalisation inside the model."
        )
    images = images.detach().float().cpu().contiguous().clamp(0, 1)
    return quantize_to_8_bit(images) if quantize else images


def describe_channels_last(image_shape: Sequence[int]) -> str:
    """Return the remedy if `image_shape` looks like H×W×C and not C×H×W; otherwise ""."""
    first, _, last = image_shape
    if last not in (1, 3, 4) or first <= 4:
        return ""
    return (
        f"images of shape {tuple(image_shape)} look like H×W×C, and must be C×H×W: pass "
        "images.permute(0, 3, 1, 2), or images.transpose(0, 3, 1, 2) in NumPy. If the model "
        "takes N×H×W×C, begin its forward with x = x.permute(0, 2, 3, 1)."
    )


def validate_integer(name: str, value: object, minimum: float = 1) -> int:
    """Return `value`, the argument for the parameter `name`, as an int >= `minimum`."""
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < minimum:
        bound = f" >= {minimum}" if math.isfinite(minimum) else ""
        raise InputError(f"{name} must be an integer{bound}, got {value!r}.")
    return int(value)


def validate_mask(mask: Mask, shape: Sequence[int]) -> Tensor | None:
    """Return `mask` as N×D booleans, for images whose `shape` is N×C×H×W."""
    if mask is None:
        return None
    batch_size, _, height, width = shape
    if isinstance(mask, str):
        mask = decode_mask(mask, (height, width))
    expected = f"mask must hold booleans, {height}×{width} or {batch_size}×{height}×{width}"
    try:
        pixels = torch.as_tensor(np.array(mask) if isinstance(mask, np.ndarray) else mask).cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{expected}, got {type(mask).__name__}.") from error
    prefixes = ((), (1,), (batch_size,), (1, 1), (batch_size, 1))
    if pixels.dtype != torch.bool or pixels.shape not in [(*n, height, width) for n in prefixes]:
        raise InputError(f"{expected}, got {pixels.dtype} of shape {tuple(pixels.shape)}.")
    return pixels.reshape(-1, 1, height, width).expand(*shape).reshape(batch_size, -1).clone()


def convert_to_class_indices(name: str, classes: Targets, batch_size: int) -> Tensor:
    """Return `classes`, which may also be N×1 or one-hot, as `batch_size`×1 integers."""
    values = _convert_to_tensor(name, classes)
    if values.ndim == 2 and values.shape[1] > 1 and len(values) == batch_size:
        if not (((values == 0) | (values == 1)).all() and (values.sum(1) == 1).all()):
            raise InputError(
                f"{name} of shape {tuple(values.shape)} must be one-hot. "
                f"For soft labels, pass {name}.argmax(1)."
            )
        values = values.float().argmax(1)
    values = broadcast_to_column(
        name, values.squeeze(1) if values.ndim == 2 else values, batch_size
    )
    if values.dtype == torch.bool or (values.long() != values).any():
        raise InputError(f"{name} must be integer class indices, got {reprlib.repr(classes)}.")
    return values.long()


def validate_classes(
    name: str, classes: Targets, batch_size: int, class_count: int
) -> Tensor | None:
    """Return `classes`, the argument for the parameter `name`, as `batch_size`×1 indices."""
    if classes is None:
        return None
    values = convert_to_class_indices(name, classes, batch_size)
    if len(invalid := values[(values < 0) | (values >= class_count)]):
        raise InputError(
            f"{name} must be class indices from 0 to {class_count - 1}, got {int(invalid[0])}."
        )
    return values


def validate_kappa(kappa: Numbers, batch_size: int) -> Tensor:
    """Return `kappa` as a `batch_size`×1 float tensor."""
    values = broadcast_to_column("kappa", kappa, batch_size).float()
    if len(invalid := values[~values.isfinite() | (values < 0)]):
        raise InputError(f"kappa must be finite and >= 0, got {invalid[0]:g}.")
    return values


def validate_c(c: Numbers | None, batch_size: int) -> Tensor | None:
    """Return `c` as a `batch_size`×1 float tensor, unless it is None."""
    if c is None:
        return None
    values = broadcast_to_column("c", c, batch_size).float()
    if len(invalid := values[~values.isfinite() | (values <= 0)]):
        raise InputError(f"c must be finite and > 0, or None to search for it, got {invalid[0]:g}.")
    return values


def broadcast_to_column(name: str, values: Numbers, batch_size: int) -> Tensor:
    """Return a scalar, or one value per image, as a `batch_size`×1 tensor on the CPU."""
    tensor = _convert_to_tensor(name, values)
    if tensor.ndim > 1 or tensor.numel() not in (1, batch_size):
        raise InputError(
            f"{name} must be one number, or one for each of the {batch_size} images, "
            f"got shape {tuple(tensor.shape)}."
        )
    return tensor.reshape(-1, 1).expand(batch_size, 1).clone()


def _convert_to_tensor(name: str, values: object) -> Tensor:
    try:
        copied = np.array(values) if isinstance(values, np.ndarray) else values
        return torch.as_tensor(copied).detach().cpu()
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise InputError(
            f"{name} must be a number or a list of numbers, got {reprlib.repr(values)}."
        ) from error
