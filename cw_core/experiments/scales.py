"""Ranges of κ, c and ε that suit a model, and the time that an attack step takes on it."""

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor, nn

from cw_core import size_policy
from cw_core.attacks.api import attack
from cw_core.data.samples import Samples
from cw_core.engine.problem import Norm
from cw_core.experiments.probing import predict_logits

TYPICAL_LOGIT_RANGE = 20  # the highest logit minus the lowest, for an undistilled model


def estimate_logit_scale(model: nn.Module, samples: Samples) -> float:
    """Return the model's mean logit range over `TYPICAL_LOGIT_RANGE`, rounded to a power of ten."""
    images = (image for _, image in samples.iter_readable(range(len(samples)), []))
    first_image = next(images)
    sample_count = size_policy.LOGIT_SCALE_SAMPLE_COUNT.select(first_image.shape)
    batch = torch.cat([first_image, *islice(images, sample_count - 1)])
    lowest, highest = predict_logits(model, batch).aminmax(dim=1)
    logit_range = max(float((highest - lowest).mean()), 1e-6)
    return float(10 ** round(math.log10(logit_range / TYPICAL_LOGIT_RANGE)))


def _scale_values(values: list[float], factor: float) -> list[float]:
    """Multiply `values` by `factor`, and round to six significant figures."""
    return [float(f"{value * factor:g}") for value in values]


def build_log_range(low: float, high: float, per_decade: int = 16) -> list[float]:
    """Return about `per_decade` log-spaced values for each power of ten from `low` to `high`.

    The values have two significant figures, and every decade includes 1, 2 and 5.
    """
    mantissas = sorted(
        {float(f"{10 ** (index / per_decade):.2g}") for index in range(per_decade)} | {2, 5}
    )
    exponents = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    values = (value for exponent in exponents for value in _scale_values(mantissas, 10.0**exponent))
    return [value for value in values if 0.999 * low < value < 1.001 * high]


def list_kappa_values(logit_scale: float) -> list[float]:
    """Return the options of the κ slider."""
    return _scale_values([index / 4 for index in range(201)], logit_scale)


def list_kappa_sweep_values(logit_scale: float) -> list[float]:
    return _scale_values([0, 5, 10, 20, 30, 40], logit_scale)


def list_c_values(logit_scale: float) -> list[float]:
    """Return the options of the c slider."""
    return build_log_range(0.001 / logit_scale, 1000 / logit_scale, 36)


def list_c_sweep_values(logit_scale: float) -> list[float]:
    return _scale_values([0.01, 0.1, 0.2, 0.5, 1, 2, 10, 100], 1 / logit_scale)


def get_usual_epsilon(image_shape: Sequence[int], norm: Norm) -> float:
    """Return the ε at which papers usually report robust accuracy on images of `image_shape`."""
    return float(Fraction(size_policy.USUAL_EPSILONS.select(image_shape)[norm][-1]))


class StepTime(NamedTuple):
    """A linear model of the time that one attack step takes on a batch."""

    first_image_seconds: float
    extra_image_seconds: float  # for each further image

    def estimate_seconds(self, step_count: float, image_count: int) -> float:
        extra_seconds = (image_count - 1) * self.extra_image_seconds
        return step_count * (self.first_image_seconds + extra_seconds)


def measure_step_time(model: nn.Module, image: Tensor) -> StepTime:
    """Time short attacks on the 1×C×H×W `image`."""

    def time_step(images: Tensor, step_count: int) -> float:
        # The forward passes before and after the steps cost about as much as one more step.
        return attack(model, images, steps=step_count).seconds / (step_count + 1)

    if not size_policy.BATCHING_SAVES_TIME.select(image.shape):
        single_seconds = time_step(image, 3)
        return StepTime(single_seconds, single_seconds)
    attack(model, image, steps=1)  # warm-up
    batch_size = 9
    single_seconds, batch_seconds = (
        time_step(image.repeat(image_count, 1, 1, 1), 10) for image_count in (1, batch_size)
    )
    extra_seconds = (batch_seconds - single_seconds) / (batch_size - 1)
    return StepTime(single_seconds, max(single_seconds / 4, extra_seconds))
