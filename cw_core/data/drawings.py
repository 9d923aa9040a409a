"""Detecting whether a 28×28 image is a drawing to normalise, or already a model input."""

import numpy as np
from scipy import ndimage

from cw_core.data.digits import DIGIT_SIDE, IMAGE_SIDE, get_border_pixels

MAX_PERIMETER = 240  # pixels; MNIST's digits, scaled to fill the image, reach 230
_EIGHT_CONNECTIVITY = np.ones((3, 3))


def is_drawing(grey: np.ndarray, is_lossy: bool) -> bool:
    """Return False for a blank image, an MNIST digit, or an adversarial example made from either.

    Args:
        grey: 28×28 grey levels.
        is_lossy: whether the file has lossy compression, whose artefacts resemble a perturbation.
    """
    background = float(np.quantile(get_border_pixels(grey), 0.5, method="lower"))
    contrast = np.abs(grey - background)
    strokes = contrast > contrast.max() / 3
    if not strokes.any() or (background < 10 and _has_mnist_geometry(contrast, strokes)):
        return False
    return is_lossy or not _has_perturbation(grey, contrast, strokes)


def _has_mnist_geometry(contrast: np.ndarray, strokes: np.ndarray) -> bool:
    size = max(span.stop - span.start for span in ndimage.find_objects(strokes.astype(int))[0])
    centre_offset = np.abs(np.subtract(ndimage.center_of_mass(contrast), IMAGE_SIDE / 2)).max()
    return bool(DIGIT_SIDE - 6 <= size <= DIGIT_SIDE + 1 and centre_offset <= 1.5)


def _has_perturbation(grey: np.ndarray, contrast: np.ndarray, strokes: np.ndarray) -> bool:
    """Detect isolated pixels (L0), a dense pattern (L∞) or background noise (L2)."""
    areas = np.bincount(ndimage.label(strokes, _EIGHT_CONNECTIVITY)[0].flat)[1:]
    # On a light background a drawing is far likelier than an attack, so tolerate stray dots.
    max_isolated_count = 0 if np.median(grey) < 128 else 2
    has_isolated_pixels = (areas <= 2).sum() > max_isolated_count or areas.max() < 10
    perimeter = np.diff(strokes, axis=0).sum() + np.diff(strokes, axis=1).sum()
    is_background = ~ndimage.binary_dilation(strokes, _EIGHT_CONNECTIVITY, iterations=2)
    has_noise = (contrast[is_background] > 0.08 * contrast.max()).sum() > 8
    is_saturated = np.isin(grey, (0, 255)).mean() > 0.15  # never true of photographed paper
    has_dense_pattern = perimeter > MAX_PERIMETER or strokes.mean() > 0.85
    return bool(has_dense_pattern or (is_saturated and (has_isolated_pixels or has_noise)))
