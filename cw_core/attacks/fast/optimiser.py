"""Optimiser parts that the three norms share: annealing schedules and Adam-style directions."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from cw_core.engine.problem import DIVISION_EPSILON


class Cosine(NamedTuple):
    """Cosine annealing from `initial` to `final`."""

    initial: float
    final: float

    def compute_values(self, step_count: int, fraction: float = 1) -> Tensor:
        """Return one value per step, from the last `fraction` of the curve."""
        weight = (1 + (math.pi * torch.linspace(1 - fraction, 1, step_count)).cos()) / 2
        return self.final + (self.initial - self.final) * weight


class Geometric(NamedTuple):
    """Geometric interpolation from `initial` to `final`."""

    initial: float
    final: float

    def compute_values(self, step_count: int, fraction: float = 1) -> Tensor:
        """Return one value per step, from the last `fraction` of the curve."""
        progress = torch.linspace(1 - fraction, 1, step_count)
        return self.initial * (self.final / self.initial) ** progress


def create_ema_weights(weight: Tensor | float, step_count: int) -> Tensor:
    """Return the weight of each step's new value in an exponential moving average (EMA).

    `weight` is Adam's 1 − β. The first step's weight is 1, so no bias correction is needed.
    """
    return torch.where(torch.arange(step_count) > 0, weight, 1.0)


def normalize_elementwise(gradient: Tensor, magnitude: Tensor, damping: float) -> Tensor:
    """Return `gradient` / `magnitude`, so that all values move at about the same speed.

    Both are N×D. Values whose magnitude is below `damping` times the row's mean move more slowly.
    """
    return gradient / (magnitude + (damping * magnitude.mean(1, keepdim=True) + DIVISION_EPSILON))


class Moments(NamedTuple):
    """EMAs of the gradient and of its square, as in Adam. Both are N×D."""

    mean: Tensor
    mean_square: Tensor

    @staticmethod
    def create_zeros(image: Tensor) -> Moments:
        return Moments(torch.zeros_like(image), torch.zeros_like(image))

    def add_gradient(self, gradient: Tensor, weight: Tensor, square_weight: Tensor) -> Moments:
        """Return the next moments. The weights are Adam's 1 − β₁ and 1 − β₂."""
        return Moments(
            self.mean.lerp(gradient, weight),
            self.mean_square.lerp(gradient * gradient, square_weight),
        )

    def compute_direction(self, damping: float) -> Tensor:
        return normalize_elementwise(self.mean, self.mean_square.sqrt(), damping)
