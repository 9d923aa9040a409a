"""The three ways to enforce the box constraint x + δ ∈ [0, 1]ⁿ (Section V-B).

tanh        x + δ = (tanh(w) + 1) / 2, and w is optimised
clipped     f(min(max(x + δ, 0), 1)) replaces f(x + δ)
projected   x + δ is clipped to [0, 1] after each step
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Box(NamedTuple):
    """How the optimised variable w relates to x + δ. Each function defaults to the identity."""

    to_image: Callable[[Tensor], Tensor] = lambda w: w  # x + δ
    to_variable: Callable[[Tensor], Tensor] = lambda image: image  # the inverse of `to_image`
    clip: Callable[[Tensor], Tensor] = lambda image: image  # applied inside f
    project: Callable[[Tensor], Tensor] = lambda w: w  # applied after each step


BOXES = {
    # The change of variables that the paper's attacks use. The factor keeps w finite at 0 and 1.
    "tanh": Box(
        to_image=lambda w: (torch.tanh(w) + 1) / 2,
        to_variable=lambda image: torch.atanh((2 * image - 1) * 0.999999),
    ),
    # The gradient of f is zero outside the box. With `clamp` alone it is zero on the boundary too.
    "clipped": Box(
        clip=lambda image: torch.where((image >= 0) & (image <= 1), image, image.clamp(0, 1))
    ),
    "projected": Box(project=lambda w: w.clamp(0, 1)),
}
