"""Normalising a drawn or photographed digit to MNIST's format.

MNIST's digits are light on black, scaled to fit 20×20 pixels, and centred by their centre of mass
in 28×28. In this module, `contrast` is each pixel's difference from the background in grey levels,
and `strokes` is a boolean foreground mask.
"""

import math

import numpy as np
from PIL import Image
from scipy import ndimage

from cw_core.data.ruling import remove_ruled_lines

IMAGE_SIDE, DIGIT_SIDE = 28, 20
RELATIVE_STROKE_WIDTH = 2.4 / DIGIT_SIDE  # of a typical MNIST digit, as a fraction of its size
WORKING_SIDE = 640  # the longer side during segmentation
MIN_STROKE_CONTRAST = 8  # grey levels
NOISE_FACTOR = 4  # a stroke's contrast exceeds that of a typical background pixel by this factor
MIN_RELATIVE_CONTRAST = 0.15  # a fading stroke is kept down to this fraction of the maximum


def normalize_digit(grey: Image.Image) -> Image.Image | None:
    """Return the digit in `grey` as a 28×28 MNIST-style image, or None if `grey` is blank."""
    scale = WORKING_SIDE / max(grey.size)
    resized = grey.resize((math.ceil(grey.width * scale), math.ceil(grey.height * scale)))
    contrast = remove_ruled_lines(_subtract_background(np.asarray(resized, np.float32)))
    noise_floor = NOISE_FACTOR * float(np.percentile(contrast, 40))
    if contrast.max() <= max(MIN_STROKE_CONTRAST, noise_floor):
        return None
    strokes = _select_digit_components(_segment_strokes(contrast, noise_floor, scale))
    strokes = _dilate_strokes(_crop_to_bounding_box(strokes))
    scaled = _pad_to_square(strokes).resize((DIGIT_SIDE, DIGIT_SIDE), Image.Resampling.LANCZOS)
    row, column = ndimage.center_of_mass(np.asarray(scaled, np.float32) + 1e-6)
    digit = Image.new("L", (IMAGE_SIDE, IMAGE_SIDE))
    digit.paste(scaled, (round(IMAGE_SIDE / 2 - column), round(IMAGE_SIDE / 2 - row)))
    return digit


def get_border_pixels(image: np.ndarray) -> np.ndarray:
    return np.concatenate([image[0], image[-1], image[:, 0], image[:, -1]])


def _subtract_background(grey: np.ndarray) -> np.ndarray:
    """Return each pixel's contrast with its local background, which may be lit unevenly."""
    grey = ndimage.gaussian_filter(grey, 1)
    if (contrast := _subtract_uniform_background(grey)) is not None:
        return contrast
    subsampled = grey[::8, ::8]
    residual = subsampled - ndimage.median_filter(subsampled, max(subsampled.shape) // 3 + 1)
    if (residual**3).sum() < 0:  # negative skew means dark strokes
        grey = 255 - grey
    return np.asarray(ndimage.white_tophat(grey, max(grey.shape) // 4 + 1))


def _subtract_uniform_background(grey: np.ndarray) -> np.ndarray | None:
    """Return the contrast with a pure black or white background, or None for any other.

    A paint program's strokes can be too wide for the top-hat filter to distinguish from shadows,
    but such an image has no shadows.
    """
    background = np.median(grey[[0, 0, -1, -1], [0, -1, 0, -1]])
    contrast = np.abs(grey - background)
    is_solid = contrast > 0.75 * contrast.max()
    if 5 < background < 250 or (contrast > 0.1 * contrast.max()).sum() >= 3 * is_solid.sum():
        return None
    bounding_box = ndimage.find_objects(is_solid.astype(np.uint8))[0]
    content = is_solid[bounding_box]
    if min(content.shape) > WORKING_SIDE / 4 and get_border_pixels(content).mean() > 0.9:
        # The content is an image inside a border, as in a screenshot or a plot.
        interior = grey[bounding_box][4:-4, 4:-4]
        return _subtract_background(interior) if content.mean() > 0.6 else None
    return np.asarray(contrast)


def _segment_strokes(contrast: np.ndarray, noise_floor: float, scale: float) -> np.ndarray:
    """Return the strokes by hysteresis thresholding: weak pixels connected to strong ones.

    The weak threshold is about half of the local maximum, so a fading stroke keeps its width.
    """
    local_max = ndimage.maximum_filter(contrast, max(15, round(4 * scale)))
    is_strong = contrast > 0.45 * contrast.max()
    min_contrast = max(MIN_RELATIVE_CONTRAST * contrast.max(), noise_floor)
    is_weak = (contrast > 0.45 * local_max) & (local_max > min_contrast)
    components, _ = ndimage.label(ndimage.maximum_filter(is_weak, 7))
    return np.asarray(is_weak & np.isin(components, components[is_strong]))


def _select_digit_components(strokes: np.ndarray) -> np.ndarray:
    """Remove small components and, if others remain, those at the border, such as a table top."""
    components, component_count = ndimage.label(ndimage.maximum_filter(strokes, 7))
    areas = np.bincount(components[strokes], minlength=component_count + 1)
    interior_areas = areas.copy()
    interior_areas[get_border_pixels(components)] = 0
    if interior_areas.max() > 0.002 * strokes.size or interior_areas.max() > 0.2 * areas.max():
        min_area = 0.1 * interior_areas.max()
        digit = strokes & (interior_areas > min_area)[components]
        for index in np.flatnonzero((interior_areas == 0) & (areas > min_area)):
            if _is_part_of_digit(digit, strokes & (components == index)):
                interior_areas[index] = areas[index]
        areas = interior_areas
    return np.asarray(strokes & (areas > 0.1 * areas.max())[components])


def _is_part_of_digit(digit: np.ndarray, component: np.ndarray) -> bool:
    """Return whether a `component` at the border belongs to `digit`.

    It must be near the digit, have a similar stroke width, and not be a line across the image.
    """
    cropped_digit = _crop_to_bounding_box(digit)
    cropped_component = _crop_to_bounding_box(component)
    relative_extent = np.divide(cropped_component.shape, component.shape)
    max_gap = max(cropped_digit.shape) // 4
    return bool(
        not (relative_extent.max() > 0.95 and relative_extent.min() < 0.2)
        and ndimage.maximum_filter(digit, 2 * max_gap + 1)[component].any()
        and _estimate_stroke_width(cropped_component) < 2 * _estimate_stroke_width(cropped_digit)
    )


def _estimate_stroke_width(strokes: np.ndarray) -> float:
    """Use the distance transform, whose mean inside a line is a quarter of the line's width."""
    distances = ndimage.distance_transform_edt(np.pad(strokes, 1))
    return float(4 * (distances[distances > 0].mean() - 0.5))


def _crop_to_bounding_box(strokes: np.ndarray) -> np.ndarray:
    return np.asarray(strokes[ndimage.find_objects(strokes.astype(np.uint8))[0]])


def _dilate_strokes(strokes: np.ndarray) -> np.ndarray:
    """Widen `strokes` to MNIST's width, because a pen line vanishes when scaled to 20 pixels."""
    missing_width = RELATIVE_STROKE_WIDTH * max(strokes.shape) - _estimate_stroke_width(strokes)
    radius = max(0, round(missing_width / (2 - 2 * RELATIVE_STROKE_WIDTH)))
    return np.asarray(ndimage.distance_transform_edt(~np.pad(strokes, radius)) <= radius)


def _pad_to_square(strokes: np.ndarray) -> Image.Image:
    paddings = [max(strokes.shape) - length for length in strokes.shape]
    padded = np.pad(strokes, [(padding // 2, padding - padding // 2) for padding in paddings])
    return Image.fromarray(padded * np.uint8(255))
