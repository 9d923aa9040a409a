"""The text encoding of a pixel mask, which needs no quoting in a URL or a shell.

The format is HEIGHTxWIDTH-DATA. DATA has one bit per pixel, set where the pixel differs from the
one above it, compressed with deflate and encoded in base64url.
"""

import base64
import re
import zlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from cw_core.errors import InputError

_MASK_PATTERN = re.compile(r"(\d{1,5})x(\d{1,5})-([\w-]+)", re.ASCII)
_RAW_DEFLATE = -zlib.MAX_WBITS  # a negative `wbits` omits the zlib header
_MAX_QUOTED_LENGTH = 40  # characters of an invalid text in an error message


def is_mask_text(text: str) -> bool:
    """Return whether `text` has the format of an encoded mask, without decoding it."""
    return bool(_MASK_PATTERN.fullmatch(text.strip()))


def encode_mask(mask: Tensor) -> str:
    """Return the text encoding of the H×W boolean `mask`."""
    row_differences = np.diff(mask.cpu().numpy().astype(bool), axis=0, prepend=False)
    compressed = zlib.compress(np.packbits(row_differences).tobytes(), 9, _RAW_DEFLATE)
    data = base64.urlsafe_b64encode(compressed).decode().rstrip("=")
    return f"{mask.shape[0]}x{mask.shape[1]}-{data}"


def decode_mask(text: str, shape: Sequence[int]) -> Tensor:
    """Return the H×W boolean mask that `text` encodes, or raise InputError.

    Args:
        text: the output of `encode_mask`.
        shape: the height and width of the images, which the mask must match.
    """
    excerpt = text[:_MAX_QUOTED_LENGTH] + "…" * (len(text) > _MAX_QUOTED_LENGTH)
    corrupt_error = InputError(
        f"mask is truncated or corrupt, got {excerpt!r}. Copy the complete text again."
    )
    if not (match := _MASK_PATTERN.fullmatch(text.strip())):
        raise corrupt_error
    height, width = int(match[1]), int(match[2])
    if (height, width) != tuple(shape):
        raise InputError(f"mask is for {height}×{width} images, not {shape[0]}×{shape[1]}.")
    byte_count, decompressor = -(-height * width // 8), zlib.decompressobj(_RAW_DEFLATE)
    try:
        data = decompressor.decompress(base64.urlsafe_b64decode(match[3] + "=="), byte_count + 1)
    except (ValueError, zlib.error) as error:
        raise corrupt_error from error
    if len(data) != byte_count or not decompressor.eof:
        raise corrupt_error
    bits = np.unpackbits(np.frombuffer(data, np.uint8), count=height * width)
    return torch.from_numpy(np.logical_xor.accumulate(bits.reshape(height, width), axis=0))
