"""Evaluating at known values of ε, where an image's search ends once its outcome is decided."""

import math
from collections.abc import Iterable, Sequence
from numbers import Real

import torch
from torch import Tensor

from cw_core.attacks.fast.early_stopping import count_nonlinearity_signs
from cw_core.attacks.fast.restarts import select_initial_runs
from cw_core.attacks.fast.tuning import Decision
from cw_core.engine.gradients.checks import check_local_slope
from cw_core.engine.problem import Candidate
from cw_core.engine.search.loop import Search
from cw_core.errors import InputError

type Epsilons = tuple[float, ...] | None  # sorted and distinct; None stands for every ε
RELATIVE_TOLERANCE = 1e-5  # covers the rounding error of k/255 in float32


def validate_epsilon(eps: object) -> float:
    is_number = isinstance(eps, Real) or (isinstance(eps, Tensor) and eps.numel() == 1)
    if not is_number or not (value := float(eps)) >= 0:  # type: ignore[arg-type]
        raise InputError(f"eps must be a number >= 0, got {eps!r}.")
    return value


def validate_epsilons(eps: float | Iterable[float] | None) -> Epsilons:
    """Return the `eps` argument of `robustness`, which is one value or several."""
    if eps is None:
        return None
    is_scalar = isinstance(eps, str) or getattr(eps, "ndim", None) == 0
    items = eps if isinstance(eps, Iterable) and not is_scalar else [eps]
    values = set(map(validate_epsilon, items))
    if not values:
        raise InputError(f"eps must hold at least one value, or be None; got {eps!r}.")
    return tuple(sorted(values))


def is_robust_at(distance: Tensor, eps: float) -> Tensor:
    return distance > eps * (1 + RELATIVE_TOLERANCE)


def find_robust_epsilon(distance: Tensor, epsilons: Sequence[float]) -> Tensor:
    """Return the greatest of the sorted `epsilons` below each `distance`, or else 0, in float64."""
    result = torch.zeros_like(distance, dtype=torch.float64, device="cpu")
    for eps in epsilons:
        result.masked_fill_(is_robust_at(distance.cpu(), eps), eps)
    return result


class DecisionRule:
    """Selects the images of `search` whose outcome at `epsilons` more steps would not change.

    An image is decided if it is fooled at every ε. If its gradient can be trusted, it is also
    decided once its distance exceeds the next lower ε by a gap that narrows with the step count.
    """

    def __init__(self, search: Search, epsilons: Sequence[float], trust_gradient: bool) -> None:
        network, problem = search.network, search.problem
        self.search, self.epsilons = search, epsilons
        self.is_trusted = torch.zeros_like(problem.target_margin, dtype=torch.bool)
        is_masked = network.has_non_differentiable_ops or network.is_gradient_misleading
        if trust_gradient and not (is_masked or network.proxy):
            self.is_trusted = check_local_slope(network, problem)
        initial_runs = select_initial_runs(problem, network.image_shape)
        self._initial_step_count = sum(run.step_count for run in initial_runs)
        self._unit_gap_steps: Tensor | None = None

    def is_fooled(self, best: Candidate) -> Tensor:
        """Return N×1, true where `best` lies within every positive ε."""
        is_within = find_robust_epsilon(best.distance, self.epsilons) == 0
        return best.is_adversarial & is_within.to(best.distance.device)

    def is_decided(self, best: Candidate, step_counts: Tensor | None = None) -> Tensor:
        """Return N×1. `step_counts` is N×1, or None once the restarts have ended."""
        gap = torch.full_like(best.distance, Decision.MIN_GAP)
        if step_counts is not None:
            if step_counts.max() < self._initial_step_count:
                return self.is_fooled(best)
            gap = gap.maximum((self._get_unit_gap_steps(best) / step_counts) ** 2)
        epsilon = find_robust_epsilon(best.distance, self.epsilons).to(gap)
        is_beyond = (best.distance > epsilon * (1 + gap)) & (best.distance < math.inf)
        return self.is_fooled(best) | (is_beyond & self.is_trusted)

    def _get_unit_gap_steps(self, best: Candidate) -> Tensor:
        if self._unit_gap_steps is None:
            network, problem = self.search.network, self.search.problem
            is_nonlinear = count_nonlinearity_signs(network, problem, best) >= 2
            linear_steps, nonlinear_steps = Decision.UNIT_GAP_STEPS[problem.norm]
            self._unit_gap_steps = torch.where(is_nonlinear, nonlinear_steps, linear_steps)
        return self._unit_gap_steps
