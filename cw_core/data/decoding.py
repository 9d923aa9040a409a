"""Decoding an image file to a downsampled, upright 8-bit image, in bounded memory."""

import contextlib
import io
import math
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
lazy from pillow_heif import register_heif_opener

from cw_core.errors import InputError

type ImageSource = str | os.PathLike[str] | bytes

MAX_MEGABYTES = 100
MAX_PHONE_MEGAPIXELS = 210  # JPEG and HEIC; the largest phone cameras produce 200
MAX_MEGAPIXELS = 70  # other formats, whose decoders use up to 16 bytes per pixel
MAX_SIDE = 1_000_000  # as in libpng; decoding and resampling also use memory for each row
LIMITS_TEXT = (
    f"{MAX_MEGABYTES} MB and {MAX_MEGAPIXELS} megapixels ({MAX_PHONE_MEGAPIXELS} for JPEG and HEIC)"
)
FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM", "HEIF")
FORMAT_NAMES = "PNG, JPEG, WebP, AVIF, HEIC, BMP, GIF, TIFF or PGM/PPM"
IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".webp", ".avif", ".heic", ".heif"),
    *(".bmp", ".gif", ".tif", ".tiff", ".pgm", ".ppm"),
)
DEFAULT_MIN_SIDE = 1024  # larger images are first downsampled to about this size
MAX_AREA_FACTOR = 8  # a long image is downsampled to about this many times `min_side` squared
LARGE_IMAGE_PIXEL_COUNT = 4_000_000  # larger images are decoded one at a time
STRIP_PIXEL_COUNT = 1_000_000  # converted at a time, so that a large image is never copied in full

_PHONE_FORMATS = ("JPEG", "MPO", "HEIF")
_large_image_lock, _pixel_limit_lock = threading.Lock(), threading.Lock()


class DecodedImage(NamedTuple):
    image: Image.Image  # L, RGB, RGBA or CMYK; `info` has the keys "icc_profile" and "Software"
    format: str
    has_more_frames: bool
    header: bytes  # the first bytes of the file


def decode_image(source: ImageSource, min_side: int = DEFAULT_MIN_SIDE) -> DecodedImage:
    """Decode the first frame of an image file, or raise InputError.

    Args:
        source: the file's path or contents.
        min_side: downsampling leaves the shorter side at least this many pixels, or half as
            many in a very long image.
    """
    register_heif_opener()
    if not isinstance(source, str | os.PathLike | bytes):
        raise InputError(f"source must be a path or bytes, got {type(source).__name__}.")
    name = "The file" if isinstance(source, bytes) else Path(source).name
    size_error = InputError(f"{name} is too large: an image may have up to {LIMITS_TEXT}.")
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file:
            header = file.read(64)
            if file.seek(0, os.SEEK_END) > MAX_MEGABYTES * 2**20:
                raise size_error
            original = _open_image(file)
            is_photo, pixel_count = original.format in _PHONE_FORMATS, math.prod(original.size)
            if pixel_count > (MAX_PHONE_MEGAPIXELS if is_photo else MAX_MEGAPIXELS) * 10**6:
                raise size_error
            if max(original.size) > MAX_SIDE:
                raise InputError(
                    f"{name} is {original.width:,}×{original.height:,} pixels, but a side may "
                    f"have up to {MAX_SIDE:,}. Crop it."
                )
            file_format = str(original.format)
            # A photo's additional frames are depth maps and previews.
            has_more_frames = not is_photo and getattr(original, "is_animated", False)
            is_large = pixel_count > LARGE_IMAGE_PIXEL_COUNT
            with _lock_large_image() if is_large else contextlib.nullcontext():
                original.draft(None, (min_side, min_side))
                image = _apply_orientation(_downsample_image(original, min_side), original)
                del original  # free its memory before the lock is released
            return DecodedImage(image, file_format, has_more_frames, header)
    except InputError:
        raise
    except (Image.DecompressionBombError, MemoryError) as error:
        raise size_error from error
    except UnidentifiedImageError as error:
        raise InputError(f"{name} is not a {FORMAT_NAMES} image, or it is truncated.") from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError) as error:
        cause = getattr(error, "strerror", None) or f"it is truncated or corrupt ({error})"
        raise InputError(f"{name} cannot be read: {cause}.") from error


def _open_image(file: IO[bytes]) -> Image.Image:
    """Read the header of `file`. Pillow's pixel limit is raised for that call only.

    Its default rejects a 200-megapixel photo, and it cannot be set for one image.
    """
    with _pixel_limit_lock:
        caller_limit = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = caller_limit and max(caller_limit, MAX_PHONE_MEGAPIXELS * 10**6)
        try:
            return Image.open(file, formats=FORMATS)
        finally:
            Image.MAX_IMAGE_PIXELS = caller_limit


@contextlib.contextmanager
def _lock_large_image() -> Iterator[None]:
    """Decode one large image at a time, in blocks that return to the system when they are freed.

    Blocks of Pillow's default size would stay in each session thread's arena.
    """
    allocator = Image.core  # type: ignore[attr-defined]
    with _large_image_lock:
        caller_block_size = allocator.get_block_size()
        allocator.set_block_size(64 * 2**20)
        try:
            yield
        finally:
            allocator.set_block_size(caller_block_size)


def _downsample_image(original: Image.Image, min_side: int) -> Image.Image:
    """Reduce `original` by an integer factor and convert it to 8 bits, one strip at a time."""
    original.load()
    width, height = original.size
    area_factor = math.isqrt(width * height // (MAX_AREA_FACTOR * min_side**2))
    shorter_side = min(width, height)
    factor = max(1, shorter_side // min_side, min(area_factor, 2 * shorter_side // min_side))
    mode = original.mode if original.mode in ("L", "CMYK") else "RGB"
    if original.mode.startswith(("I", "F")):
        mode = "F"
    elif original.has_transparency_data:
        mode = "RGBA"
    # Pillow interprets unsigned 32-bit values, which are TIFF's default, as signed.
    is_unsigned = getattr(original, "tag_v2", {}).get(ExifTags.Base.SampleFormat, (1,)) == (1,)

    downsampled = Image.new(mode, (math.ceil(width / factor), math.ceil(height / factor)))
    strip_height = factor * math.ceil(STRIP_PIXEL_COUNT / width / factor)
    for top in range(0, height, strip_height):
        strip = original.crop((0, top, width, min(top + strip_height, height)))
        if strip.mode == "I" and is_unsigned:
            strip = Image.fromarray(np.asarray(strip).view(np.uint32).astype(np.float32))
        downsampled.paste(strip.convert(mode).reduce(factor), (0, top // factor))
    if mode == "RGBA" and downsampled.getchannel("A").getextrema()[0] == 255:
        return downsampled.convert("RGB")  # as in a screenshot; compositing it would be slow
    if mode != "F":
        return downsampled
    # PNG defines white, and Pillow scales a PGM's declared maximum to the same value.
    is_16_bit = original.format in ("PNG", "PPM") and original.mode.startswith("I")
    return _scale_to_8_bit(downsampled, 65535 if is_16_bit else None)


def _scale_to_8_bit(image: Image.Image, white_level: float | None) -> Image.Image:
    """Scale a float image by `white_level`. None selects the lowest common level that fits."""
    values = np.nan_to_num(np.asarray(image), posinf=0, neginf=0)
    if white_level is None:
        low, high = float(values.min()), float(values.max())
        common_levels = (1, 255, 4095, 65535, 2**31, 2**32)
        overshoot = 0.25  # resampled floats can exceed their nominal range
        fitting_levels = (level for level in common_levels if high <= level * (1 + overshoot))
        white_level = next(fitting_levels, high)
        if low < -overshoot * white_level or high < white_level / 256:
            # The values are normalised or on an uncommon scale, so use min-max scaling.
            values, white_level = values - low, high - low or 1
    return Image.fromarray((values * (255 / white_level)).round().clip(0, 255).astype(np.uint8))


def _apply_orientation(image: Image.Image, original: Image.Image) -> Image.Image:
    """Rotate `image` in place by the EXIF orientation of `original`, and copy its metadata.

    No other EXIF tag is copied, because any of them may be malformed.
    """
    with contextlib.suppress(Exception):  # Pillow raises many types on tags that viewers ignore
        image.getexif()[ExifTags.Base.Orientation] = original.getexif()[ExifTags.Base.Orientation]
    ImageOps.exif_transpose(image, in_place=True)
    image.info = {key: original.info.get(key) for key in ("icc_profile", "Software")}
    return image
