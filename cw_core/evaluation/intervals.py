"""95% confidence intervals for success rates and mean distances."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from statistics import fmean, stdev

lazy from scipy.special import stdtrit
lazy from scipy.stats import binomtest  # slow to import


@dataclass(frozen=True)
class DistanceSummary:
    """The success rate and the mean distance of a set of attacks."""

    attack_count: int
    success_count: int
    success_interval: tuple[float, float]
    mean_distance: float  # over the successes; NaN if there are none
    mean_half_width: float  # of the confidence interval of `mean_distance`

    @property
    def success_rate(self) -> float:
        return self.success_count / self.attack_count


@lru_cache(maxsize=4096)  # an accuracy curve repeats the same few arguments
def compute_wilson_interval(success_count: int, sample_count: int) -> tuple[float, float]:
    """Return the Wilson score interval of the proportion `success_count / sample_count`."""
    lower, upper = binomtest(success_count, sample_count).proportion_ci(method="wilson")
    return float(lower), float(upper)


def compute_t_half_width(values: Sequence[float]) -> float:
    """Return the half-width of Student's t interval of the mean, or NaN for under two values."""
    if len(values) < 2:
        return math.nan
    return float(stdtrit(len(values) - 1, 0.975)) * stdev(values) / math.sqrt(len(values))


def summarise_distances(distances: Sequence[float]) -> DistanceSummary:
    """Summarise attacks from their `distances`, in which NaN marks a failure."""
    successes = [distance for distance in distances if not math.isnan(distance)]
    return DistanceSummary(
        attack_count=len(distances),
        success_count=len(successes),
        success_interval=compute_wilson_interval(len(successes), len(distances)),
        mean_distance=fmean(successes) if successes else math.nan,
        mean_half_width=compute_t_half_width(successes),
    )
