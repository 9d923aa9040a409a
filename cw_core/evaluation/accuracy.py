"""The result of `robustness`: robust accuracy at every ε, from each image's distance."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from cw_core import size_policy
from cw_core.display.accuracy_figure import format_accuracy_summary, paint_accuracy_figure
from cw_core.display.figure_files import NOTEBOOK_DPI, FigurePainter, encode_figure, write_figure
from cw_core.display.quantities import parse_fraction
from cw_core.engine.problem import Norm
from cw_core.engine.result import Obstacle
from cw_core.errors import InputError
from cw_core.evaluation.epsilons import RELATIVE_TOLERANCE, Epsilons, is_robust_at, validate_epsilon
from cw_core.evaluation.intervals import compute_wilson_interval
from cw_core.evaluation.self_checks import find_broken_images


class AccuracyCurve(NamedTuple):
    """Robust accuracy and the bounds of its 95% interval, at each of `epsilons`."""

    epsilons: list[float]
    accuracy: list[float]
    lower: list[float]
    upper: list[float]


@dataclass(frozen=True)
class Robustness:
    """The result of `robustness` on N images.

    Attributes:
        distance: N. It is 0 for a misclassified image, and ∞ if the attack failed.
        adversarial: N×C×H×W, the images at those distances.
        draws: N×K. Column k is the smallest distance that fools k + 1 of a stochastic model's K
            forward passes. For a deterministic model, K is 1 and the column is `distance`.
        broken: N. True where the attack cannot be trusted, because this image or too many others
            failed a self-check. The distance is then no evidence of robustness.
        norm: the norm of the distances.
        obstacles: gradient-masking diagnostics, and a warning if any of `broken` is true.
        failed_checks: for each image, the key in `self_checks.CHECKS` of the first check that it
            failed, or "".
        quantize: whether the images were restricted to 8 bits.
        eps: the values at which each image was decided, or None if the search ran to its end. With
            values, a distance is only an upper bound, and `accuracy` refuses any other ε but 0.
    """

    distance: Tensor
    adversarial: Tensor
    draws: Tensor
    broken: Tensor
    norm: Norm
    obstacles: tuple[Obstacle, ...]
    failed_checks: tuple[str, ...] = ()
    quantize: bool = False
    eps: Epsilons = None

    def accuracy(self, eps: float) -> float:
        """Return the robust accuracy under perturbations of norm at most `eps`."""
        return self._count_robust(eps, include_broken=eps == 0) / len(self.draws)

    def interval(self, eps: float) -> tuple[float, float]:
        """Return the 95% Wilson interval of `accuracy(eps)`.

        The lower bound counts `broken` images as not robust, and the upper bound as robust.
        """
        min_robust_count = self._count_robust(eps, include_broken=eps == 0)
        max_robust_count = self._count_robust(eps, include_broken=True)
        lower, _ = compute_wilson_interval(math.floor(min_robust_count), len(self.draws))
        _, upper = compute_wilson_interval(math.ceil(max_robust_count), len(self.draws))
        return lower, upper

    def compute_accuracy_curve(self, epsilons: Sequence[float]) -> AccuracyCurve:
        """Return `accuracy` and `interval` at each of `epsilons`."""
        intervals = [self.interval(eps) for eps in epsilons]
        return AccuracyCurve(
            epsilons=list(epsilons),
            accuracy=[self.accuracy(eps) for eps in epsilons],
            lower=[lower for lower, _ in intervals],
            upper=[upper for _, upper in intervals],
        )

    def save_figure(self, path: str | os.PathLike[str], name: str = "") -> None:
        """Write a plot of robust accuracy against ε: the whole curve, or only the points of `eps`.

        Args:
            path: ends in .png, .svg or .pdf. An existing file is replaced.
            name: the model's name, for the legend.
        """
        write_figure(self._create_figure_painter(str(name)), path)

    def _create_figure_painter(self, name: str) -> FigurePainter:
        denominator = 255 if self.norm == "linf" else None
        return partial(paint_accuracy_figure, {name: self}, denominator=denominator)

    def _repr_png_(self) -> bytes:
        """Return the figure that a notebook shows."""
        return encode_figure(self._create_figure_painter(""), "png", NOTEBOOK_DPI)

    def __repr__(self) -> str:
        """Return a table of the accuracy at `eps`, or at the usual ε for images of this size."""
        texts = size_policy.USUAL_EPSILONS.select(self.adversarial.shape)[self.norm]
        table = format_accuracy_summary(self, list(map(parse_fraction, texts)))
        return "\n".join([table, *map(str, self.obstacles)])

    def _count_robust(self, eps: float, include_broken: bool) -> float:
        """Return the number of images that are robust at `eps`, averaged over `draws`."""
        eps = validate_epsilon(eps)
        known = (eps,) if self.eps is None else (0, *self.eps)
        if not (matches := [v for v in known if math.isclose(v, eps, rel_tol=RELATIVE_TOLERANCE)]):
            raise InputError(
                f"eps must be one of {', '.join(f'{value:g}' for value in known)}, got {eps:g}: "
                "the search stopped once each image was decided at those. Call robustness again "
                "with this value in eps, or without eps for the whole curve."
            )
        robust_fraction = is_robust_at(self.draws.cpu(), matches[-1]).double().mean(1)
        return float(robust_fraction[~self.broken.cpu() | bool(include_broken)].sum())


def create_robustness(
    draws: Tensor,
    adversarial: Tensor,
    failed_checks: Sequence[str],
    norm: Norm,
    quantize: bool,
    obstacles: Sequence[Obstacle] = (),
    eps: Epsilons = None,
) -> Robustness:
    """Return the result for a whole run, whose failed checks decide which images are `broken`."""
    distance = draws[:, (draws.shape[1] - 1) // 2]
    broken, warnings = find_broken_images(failed_checks, distance, eps)
    model_obstacles = dict.fromkeys(each for each in obstacles if each.kind != "broken")
    obstacles = (*model_obstacles, *warnings)
    return Robustness(
        distance, adversarial, draws, broken, norm, obstacles, tuple(failed_checks), quantize, eps
    )


def concatenate_robustness(parts: Sequence[Robustness]) -> Robustness:
    """Join the results of several batches, as if they came from one call."""
    return create_robustness(
        torch.cat([part.draws for part in parts]),
        torch.cat([part.adversarial for part in parts]),
        [name for part in parts for name in part.failed_checks],
        parts[0].norm,
        parts[0].quantize,
        [obstacle for part in parts for obstacle in part.obstacles],
        parts[0].eps,
    )
