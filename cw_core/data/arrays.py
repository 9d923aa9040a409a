"""Reading images and labels from a .npz file."""

import math
import zlib
from pathlib import Path
from typing import IO
from zipfile import BadZipFile, ZipFile

import numpy as np
import torch
from numpy.lib import format as npy_format
from torch import Tensor

from cw_core.engine.validation import RANGE_TOLERANCE
from cw_core.errors import InputError

CHUNK_VALUE_COUNT = 2**20  # converted at a time, so that a float array is never in memory
DATA_FORMATS_TEXT = (
    "The data must be a directory of image files, with one subdirectory per class or with "
    "--labels FILE.csv, or a .npz file with x_test and y_test. For idx files, CIFAR's batches or "
    "any torchvision data set, open it in Python and save it with "
    'numpy.savez("test.npz", x_test=dataset.data, y_test=dataset.targets), or pass it to '
    "robustness(model, dataset)."
)


def read_arrays(file: Path, split: str) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the images `x_<split>` of a .npz file as uint8, and their labels from `y_<split>`.

    The labels are None if the file has no such array.
    """
    try:
        with file.open("rb") as stream:
            if stream.read(2) != b"PK":
                raise InputError(f"{file} is not a .npz file. {DATA_FORMATS_TEXT}")
        with ZipFile(file) as archive:
            names = [name[:-4] for name in archive.namelist() if name.endswith(".npy")]
            if not names:
                raise InputError(f"{file} is an archive without arrays. {DATA_FORMATS_TEXT}")
            if f"x_{split}" not in names:
                raise KeyError(f"its arrays are {', '.join(names[:10])}.")
            with archive.open(f"x_{split}.npy") as member:
                images = _read_pixels(member, f"x_{split} in {file}")
            if f"y_{split}" not in names:
                return images, None
            with archive.open(f"y_{split}.npy") as member:
                labels = npy_format.read_array(member)
    except InputError:
        raise
    except (OSError, KeyError, ValueError, TypeError, EOFError, BadZipFile, zlib.error) as error:
        cause = error.args[0] if isinstance(error, KeyError) else str(error)
        if "allow_pickle" in cause:  # NumPy's message recommends it, which is unsafe
            cause = "it must contain arrays of numbers or strings, not Python objects."
        raise InputError(
            f"{file} is not a readable .npz file with x_{split} and y_{split}: {cause}"
        ) from error
    return images, flatten_labels(labels, len(images), f"y_{split} in {file}")


def flatten_labels(labels: np.ndarray, image_count: int, name: str) -> np.ndarray:
    """Return N, N×1 or one-hot `labels` as one index or name per image. `name` is for errors."""
    if labels.ndim == 2 and labels.shape[1] > 1 and labels.dtype.kind in "biuf":
        labels = labels.argmax(1)
    if labels.size != image_count or labels.dtype.kind not in "biufSU":
        raise InputError(
            f"{name} must have one class index or name for each of {image_count} images, "
            f"got {labels.dtype} of shape {labels.shape}."
        )
    return labels.flatten()


def _read_pixels(stream: IO[bytes], name: str) -> np.ndarray:
    """Convert a .npy `stream` of integers in [0, 255] or floats in [0, 1] to uint8, in chunks."""
    is_version_1 = npy_format.read_magic(stream) == (1, 0)
    shape, is_fortran_order, dtype = (
        npy_format.read_array_header_1_0 if is_version_1 else npy_format.read_array_header_2_0
    )(stream)
    if len(shape) < 2 or not math.prod(shape):
        raise InputError(f"There are no images: {name} has shape {shape}.")
    expected = f"{name} must be integers in [0, 255], or floats in [0, 1] with no normalisation"
    if dtype.kind not in "iuf":
        raise InputError(f"{expected}, got {'Python objects' if dtype.hasobject else dtype}.")
    white_level = 1 if dtype.kind == "f" else 255
    pixels = np.empty(math.prod(shape), np.uint8)
    for start in range(0, len(pixels), CHUNK_VALUE_COUNT):
        chunk = pixels[start : start + CHUNK_VALUE_COUNT]
        values = np.frombuffer(stream.read(len(chunk) * dtype.itemsize), dtype, len(chunk))
        low, high = float(values.min()), float(values.max())
        if not -RANGE_TOLERANCE <= low <= high <= white_level + RANGE_TOLERANCE:
            raise InputError(f"{expected}, got {dtype} with values from {low:g} to {high:g}.")
        chunk[:] = (values * 255.0).round() if dtype.kind == "f" else values
    return pixels.reshape(shape, order="F" if is_fortran_order else "C")


def convert_image_array(images: np.ndarray, shape: tuple[int, ...], source_name: str) -> Tensor:
    """Return `images` as an N×C×H×W tensor, or raise InputError.

    Args:
        images: uint8, as N×H×W, N×H×W×C or N×C×H×W.
        shape: the expected C×H×W.
        source_name: the file or dataset, for error messages.
    """
    pixels = torch.from_numpy(images[..., None] if images.ndim == 3 else images)
    if pixels.ndim == 4 and pixels.shape[1:] != shape:
        pixels = pixels.permute(0, 3, 1, 2)
    if pixels.shape[1:] != shape:
        raise InputError(
            f"The model takes images of shape {shape} (channels, height, width), "
            f"but those in {source_name} have shape {images.shape[1:]}."
        )
    return pixels
