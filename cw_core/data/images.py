"""Preprocessing an image for a model, and encoding images as PNG."""

import contextlib
import io
import re
from typing import Literal, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageCms, ImageOps, ImageStat
from PIL.PngImagePlugin import PngInfo
from torch import Tensor

from cw_core.data.decoding import DEFAULT_MIN_SIDE, DecodedImage, ImageSource, decode_image
from cw_core.data.input_format import InputFormat
from cw_core.errors import InputError
lazy from cw_core.data.digits import normalize_digit
lazy from cw_core.data.drawings import is_drawing

type PreprocessingMode = Literal["exact", "prepared"]
MODE_DESCRIPTIONS: dict[PreprocessingMode, str] = {
    "exact": "as it is, pixel for pixel",
    "prepared": "as a drawing, made to look like an MNIST digit",
}
SOFTWARE_TAG = "C&W Explorer"  # identifies the PNGs that `encode_png` wrote
# Version 1's PNGs have no tag, but a rare header: 8-bit grey, no chunk between IHDR and IDAT, and
# zlib's fastest level. Paint programs, Pillow's default and libpng all differ from it.
_VERSION_1_PNG_HEADER = re.compile(rb"\x89PNG.{8}IHDR.{8}\x08\0\0\0\0.{8}IDAT\x78\x01", re.DOTALL)


class PreprocessedImage(NamedTuple):
    image: Tensor  # 1×C×H×W in [0, 1]
    mode: PreprocessingMode  # "exact" if the image was not resampled
    alternative_mode: PreprocessingMode | None = None  # set if the file is ambiguous
    notes: tuple[str, ...] = ()  # sentences for the user


def read_preprocessed_image(
    source: ImageSource, input_format: InputFormat, mode: PreprocessingMode | None = None
) -> PreprocessedImage:
    """Decode an image file and apply `preprocess_image` to it."""
    min_side = max(DEFAULT_MIN_SIDE, 2 * max(input_format.shape))
    return preprocess_image(decode_image(source, min_side), input_format, mode)


def preprocess_image(
    decoded: DecodedImage, input_format: InputFormat, mode: PreprocessingMode | None = None
) -> PreprocessedImage:
    """Convert `decoded` to a model's input.

    Args:
        decoded: the image.
        input_format: the model's input shape and preprocessing settings.
        mode: for a 28×28 image and an MNIST model, whether to keep the pixels ("exact") or
            normalise the digit ("prepared"). None detects it. Other images ignore this parameter.
    """
    if mode not in (None, *MODE_DESCRIPTIONS):  # the public name of `mode` is `reading`
        raise InputError(f'reading must be "exact", "prepared" or None, got {mode!r}.')
    channel_count, height, width = input_format.shape
    is_digit = input_format.is_digit
    has_input_size = decoded.image.size == (width, height)
    image = decoded.image if has_input_size or is_digit else _convert_to_srgb(decoded.image)
    image = _remove_alpha(image, is_digit).convert("L" if channel_count == 1 else "RGB")
    notes = ["The file has several frames or pages; this is the first."] * decoded.has_more_frames

    alternative_mode: PreprocessingMode | None = None
    if is_digit and has_input_size:
        mode = mode or _detect_mode(decoded, image)
        if mode == "prepared":
            alternative_mode = "exact"
        elif decoded.image.info["Software"] != SOFTWARE_TAG:
            alternative_mode = "prepared"
    else:
        mode = "exact" if has_input_size else "prepared"

    if mode == "prepared" and is_digit:
        digit = normalize_digit(image)
        notes += ["No ink stands out from the paper, so the image is only resized."] * (not digit)
        image = digit or image.resize((width, height))
    elif mode == "prepared":
        image = resize_and_crop(image, input_format)
    pixels = torch.from_numpy(np.array(image)).view(1, height, width, channel_count)
    model_input = pixels.permute(0, 3, 1, 2).contiguous() / 255
    return PreprocessedImage(model_input, mode, alternative_mode, tuple(notes))


def _detect_mode(decoded: DecodedImage, grey: Image.Image) -> PreprocessingMode:
    has_software_tag = decoded.image.info["Software"] == SOFTWARE_TAG
    if has_software_tag or _VERSION_1_PNG_HEADER.match(decoded.header):
        return "exact"
    return "prepared" if is_drawing(np.asarray(grey), decoded.format == "JPEG") else "exact"


def resize_and_crop(image: Image.Image, input_format: InputFormat) -> Image.Image:
    """Apply torchvision's Resize and CenterCrop, resampling only the area that the crop keeps.

    If `input_format` has a `transform`, apply that instead.
    """
    if input_format.transform:
        return input_format.transform(image)
    _, height, width = input_format.shape
    resampling = Image.Resampling[input_format.interpolation.upper()]
    if (resize := input_format.resize) is None:
        return ImageOps.fit(image, (width, height), resampling)
    if isinstance(resize, int):
        resized_width, resized_height = (resize * side // min(image.size) for side in image.size)
    else:
        resized_height, resized_width = resize
    offsets = (resized_width - width) / 2, (resized_height - height) / 2
    left, top = (
        int(offset) if input_format.crop == "floor" else round(offset) for offset in offsets
    )
    source_box = (
        left * image.width / resized_width,
        top * image.height / resized_height,
        (left + width) * image.width / resized_width,
        (top + height) * image.height / resized_height,
    )
    return image.resize((width, height), resampling, source_box)


def _convert_to_srgb(image: Image.Image) -> Image.Image:
    """Apply an embedded colour profile, such as a phone's Display P3 or a printer's CMYK."""
    if profile := image.info["icc_profile"]:
        output_mode = "RGBA" if image.mode == "RGBA" else "RGB"
        with contextlib.suppress(ImageCms.PyCMSError):  # viewers ignore an incompatible profile
            srgb = ImageCms.createProfile("sRGB")
            return (
                ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode=output_mode)
                or image
            )
    return image


def _remove_alpha(image: Image.Image, is_digit: bool) -> Image.Image:
    """Composite `image` onto white, or onto black if it is a digit with light strokes."""
    if image.mode != "RGBA":
        return image
    alpha = image.getchannel("A")
    has_light_strokes = (
        is_digit and alpha.getbbox() and ImageStat.Stat(image.convert("L"), alpha).mean[0] > 127
    )
    is_mostly_transparent = ImageStat.Stat(alpha).mean[0] < 127
    background_colour = "black" if has_light_strokes and is_mostly_transparent else "white"
    return Image.alpha_composite(Image.new("RGBA", image.size, background_colour), image)


def convert_to_pixels(image: Tensor) -> np.ndarray:
    """Return a C×H×W `image` in [0, 1] as a uint8 array, H×W or H×W×3."""
    return (image * 255).round().byte().permute(1, 2, 0).squeeze(2).cpu().numpy()


def encode_png(pixels: np.ndarray) -> bytes:
    """Encode uint8 `pixels`, H×W or H×W×3, as a PNG that is read back in "exact" mode."""
    buffer, metadata = io.BytesIO(), PngInfo()
    metadata.add_text("Software", SOFTWARE_TAG)
    Image.fromarray(pixels).save(buffer, "PNG", compress_level=1, pnginfo=metadata)
    return buffer.getvalue()
