"""The search on ε that turns a fixed-budget attack into a minimum-distance one.

ε is counted in levels. A level is one quantisation step, 1/255.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from cw_core.engine.problem import Candidate, Problem

L2_RELATIVE_TOLERANCE = 0.01  # of the distance; under L∞, the search resolves one level


def bisect_epsilon(
    problem: Problem, attack_at_epsilon: Callable[[Tensor, Tensor], Candidate]
) -> Candidate:
    """Start with an ε that covers all of [0, 1], then bisect. Return each image's best candidate.

    Args:
        problem: under L∞ or L2.
        attack_at_epsilon: receives each image's ε in levels and whether to attack it, both N×1.
    """
    is_l2 = problem.norm == "l2"
    max_levels = math.ceil(255 * problem.x.shape[1] ** 0.5) if is_l2 else 255
    best = Candidate.create_empty(problem)
    lower_bound = torch.zeros_like(problem.target_margin)
    levels, is_active = lower_bound + max_levels, lower_bound == 0
    while is_active.any():
        candidate = attack_at_epsilon(levels, is_active)
        best = best.select_best(candidate)
        lower_bound = torch.where(is_active & ~candidate.is_adversarial, levels, lower_bound)
        upper_bound = (best.distance * 255).round()
        tolerance = (L2_RELATIVE_TOLERANCE * upper_bound).clamp(min=1) if is_l2 else 1
        is_active = (upper_bound - lower_bound > tolerance) & (upper_bound < math.inf)
        levels = ((lower_bound + upper_bound) / 2).floor()
    return best
