"""The paper's best, average and worst case (its Section V). A distance is NaN on failure."""

import math
from collections.abc import Sequence
from typing import Literal

from torch import Tensor, tensor

type Case = Literal["best", "average", "worst"]
CASES: tuple[Case, ...] = ("best", "average", "worst")
MAX_TARGET_COUNT = 9


def has_few_classes(class_count: int) -> bool:
    """Return whether every other class can be a target, within `MAX_TARGET_COUNT`."""
    return class_count <= MAX_TARGET_COUNT + 1


def select_case_distances(case: Case, distances: Sequence[float]) -> list[float]:
    """Return the distances that one image contributes to `case`.

    The best case is the easiest target, and fails only if all targets fail. The worst case is the
    hardest, and fails if any fails. The average case is a uniformly sampled target, so every
    attack contributes separately.

    Args:
        case: the case to select for.
        distances: the image's distance to each target that belongs to `case`.
    """
    if case == "average":
        return list(distances)
    ranked = sorted(distances, key=_replace_nan_with_inf)
    return [ranked[0 if case == "best" else -1]]


def compute_case_distances(distances: Tensor) -> dict[Case, Tensor]:
    """Return one distance per image for each case, or one per attack for the average case.

    Args:
        distances: images×targets.
    """
    rows = distances.tolist()
    return {
        case: tensor([distance for row in rows for distance in select_case_distances(case, row)])
        for case in CASES
    }


def select_example_targets(distances: Tensor) -> dict[Case, int]:
    """Return the indices of the easiest target, the one closest to the mean, and the hardest.

    Args:
        distances: one image's distance to each target. If all are NaN, the result is empty.
    """
    values = [_replace_nan_with_inf(distance) for distance in distances.tolist()]
    if min(values) == math.inf:
        return {}
    mean = float(distances.nanmean())
    closest_to_mean = min(values, key=lambda distance: abs(distance - mean))
    indices = map(values.index, (min(values), closest_to_mean, max(values)))
    return dict(zip(CASES, indices, strict=True))


def _replace_nan_with_inf(distance: float) -> float:
    return math.inf if math.isnan(distance) else distance
