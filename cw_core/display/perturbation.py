"""Reduce a perturbation δ to one signed plane, and choose the limit of its colour scale."""

import torch
from torch import Tensor


def select_strongest_channel(delta: Tensor) -> Tensor:
    """Return an H×W map of each pixel's signed channel value of the largest magnitude."""
    if len(delta) == 1:
        return delta[0]
    minimum, maximum = delta.aminmax(dim=0)
    # Ties are common under L∞, and are broken by the sign of the sum over channels.
    is_tied = (maximum + minimum).abs() < 1e-4
    is_positive = torch.where(is_tied, delta.sum(0) > 0, maximum > -minimum)
    return torch.where(is_positive, maximum, minimum)


def compute_colour_limit(plane: Tensor) -> int:
    """Return the magnitude, in 8-bit levels, at which the colour scale of `plane` saturates.

    It is the 95th percentile of the non-zero magnitudes, so that outliers do not hide the rest.
    """
    levels = (255 * plane.abs()).round().long().flatten()
    cumulative_counts = levels.bincount(minlength=2)[1:].cumsum(0)
    return 1 + int((cumulative_counts < 0.95 * cumulative_counts[-1]).sum())
