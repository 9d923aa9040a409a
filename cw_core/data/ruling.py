"""Removing the lines of ruled or squared paper from a photographed digit."""

import numpy as np
from scipy import ndimage

SLOPES = np.linspace(-0.16, 0.16, 41)  # up to ±9°
POINTS_PER_LINE = 32  # at which each candidate line is sampled
MAX_LINE_WIDTH = 13  # pixels
MIN_LINE_CONTRAST = 6  # grey levels
# Pairs of a minimum line count and a minimum length, as a fraction of the image width. A digit has
# straight strokes too, so ruling needs two lines from edge to edge, or four of half that length.
DETECTION_CRITERIA = ((2, 0.9), (4, 0.5))


def remove_ruled_lines(contrast: np.ndarray) -> np.ndarray:
    """Return the H×W `contrast` with the background, without horizontal and vertical ruling."""
    return _remove_horizontal_lines(_remove_horizontal_lines(contrast).T).T


def _remove_horizontal_lines(contrast: np.ndarray) -> np.ndarray:
    height, width = contrast.shape
    ridges = ndimage.maximum_filter1d(
        ndimage.white_tophat(contrast, (MAX_LINE_WIDTH, 1)), 5, axis=0
    )
    # As in a Hough transform, a candidate line is a slope and its row at the image's centre.
    row_offsets = np.outer(SLOPES, np.arange(width) - width / 2).round().astype(int)
    padding = np.abs(row_offsets).max()
    rows = np.arange(height) + padding
    columns = np.linspace(0, width - 1, POINTS_PER_LINE).astype(int)
    padded = np.pad(ridges, ((padding, padding), (0, 0)))
    profiles = padded[rows[:, None] + row_offsets[:, None, columns], columns]  # slopes×rows×points
    min_contrast = max(MIN_LINE_CONTRAST, 3 * np.median(ridges))

    for min_line_count, min_length in reversed(DETECTION_CRITERIA):
        line_contrast = np.quantile(profiles, 1 - min_length, axis=2)
        line_contrast[line_contrast < np.maximum(min_contrast, line_contrast.max(0) / 2)] = 0
        line_rows = ndimage.maximum_filter1d(line_contrast.any(0), MAX_LINE_WIDTH)
        if ndimage.label(line_rows)[1] >= min_line_count:
            break
    else:
        return contrast
    lines = np.zeros_like(padded)
    for slope_index, row in zip(*line_contrast.nonzero(), strict=True):
        line = rows[row] + row_offsets[slope_index], np.arange(width)
        lines[line] = np.maximum(lines[line], line_contrast[slope_index, row])
    lines = ndimage.maximum_filter1d(lines[padding : padding + height], 3, axis=0)
    is_line = contrast < 1.6 * lines
    # Morphological closing reconnects a stroke that crosses a line.
    closed = ndimage.grey_closing(np.where(is_line, 0, contrast), (2 * MAX_LINE_WIDTH, 1))
    return np.where(is_line, np.minimum(closed, contrast), contrast)
