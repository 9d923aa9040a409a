"""Early stopping: which images get another restart.

On an undefended model the first local minimum is nearly the best. Adversarial training leaves many
local minima, and the nearest adversarial example can lie in any of them. The gradient indicates
which case applies to an image. Every function here returns one value per image, N×1.
"""

import torch
from torch import Tensor

from cw_core.attacks.fast.tuning import (
    MIN_DISTANCE_THRESHOLDS,
    MIN_MARGIN_FRACTION,
    EarlyStoppingConfig,
    NonlinearityThresholds,
)
from cw_core.engine.network import Network
from cw_core.engine.problem import Candidate, Problem, compute_l2_norm, dot
from cw_core.engine.search.loop import Search


def compute_max_stalled_steps(
    search: Search, best: Candidate, config: EarlyStoppingConfig
) -> Tensor:
    """Return the number of steps without improvement after which each image stops."""
    network = search.network.low_precision
    sign_count = network.call_function(count_nonlinearity_signs, search.problem, best)
    no_sign_steps, one_sign_steps, many_sign_steps = config.max_stalled_steps
    return torch.where(
        sign_count == 0,
        no_sign_steps,
        torch.where(sign_count == 1, one_sign_steps, many_sign_steps),
    )


def extend_after_large_gain(
    max_stalled_steps: Tensor, previous: Candidate, current: Candidate, config: EarlyStoppingConfig
) -> Tensor:
    """Return the longest limit where a restart has just found a much better local minimum."""
    has_large_gain = current.distance < NonlinearityThresholds.LARGE_GAIN_RATIO * previous.distance
    return max_stalled_steps.masked_fill(has_large_gain, config.max_stalled_steps[-1])


def count_nonlinearity_signs(network: Network, problem: Problem, best: Candidate) -> Tensor:
    """Return how many of the `NonlinearityThresholds` each image fails.

    A failed attack, a zero gradient or a model with non-differentiable operations fails all three.
    """
    _, g_at_x = network.compute_logits_and_gradient(problem, problem.x)
    _, g = network.compute_logits_and_gradient(problem, best.image)
    value_count = problem.repeat_channels(problem.get_pixel_mask()).sum(1, keepdim=True)
    l1_l2_ratio = g.abs().sum(1, keepdim=True) / (compute_l2_norm(g) * value_count.sqrt())
    predicted_gain = dot(g_at_x, problem.x - best.image)
    first_order_ratio = predicted_gain / (best.margin - problem.original_margin)

    is_passed = torch.stack(
        [
            l1_l2_ratio >= NonlinearityThresholds.UNIFORM_L1_L2_RATIO,
            l1_l2_ratio >= NonlinearityThresholds.SPARSE_L1_L2_RATIO,
            first_order_ratio >= NonlinearityThresholds.MIN_FIRST_ORDER_RATIO,
        ]
    )
    return (~is_passed | ~best.is_adversarial | network.has_non_differentiable_ops).sum(0)


def has_improved(
    problem: Problem, previous: Candidate, current: Candidate, config: EarlyStoppingConfig
) -> Tensor:
    """Return whether the distance or, for a failure, the margin deficit has decreased enough."""
    factor, target_margin = 1 - config.min_relative_improvement, problem.target_margin
    has_lower_distance = current.distance < factor * previous.distance
    has_lower_deficit = target_margin - current.margin < factor * (target_margin - previous.margin)
    return torch.where(current.is_adversarial, has_lower_distance, has_lower_deficit)


def should_continue(
    problem: Problem,
    best: Candidate,
    stalled_steps: Tensor,
    max_stalled_steps: Tensor,
    step_count: Tensor,
    config: EarlyStoppingConfig,
) -> Tensor:
    """Return a mask of the images that get another restart.

    An adversarial image stops after `max_stalled_steps` without improvement, or at
    `config.max_steps`. A failure would be counted as robust, so it runs to
    `config.max_failed_steps`, unless its class has flipped and its margin has stalled below
    `MIN_MARGIN_FRACTION * problem.target_margin`.
    """
    is_improving = stalled_steps < max_stalled_steps
    min_margin = MIN_MARGIN_FRACTION * problem.target_margin
    is_far_below_kappa = (best.margin > 0) & (best.margin < min_margin)
    continue_success = is_improving & (step_count < config.max_steps)
    continue_failure = (is_improving | ~is_far_below_kappa) & (step_count < config.max_failed_steps)
    return torch.where(best.is_adversarial, continue_success, continue_failure)


def is_at_minimum_distance(problem: Problem, best: Candidate) -> Tensor:
    """Return whether the distance is at most one pixel (L0) or one quantisation step."""
    if not problem.is_quantized and problem.norm != "l0":
        return torch.zeros_like(best.is_adversarial)
    return best.distance < MIN_DISTANCE_THRESHOLDS[problem.norm]
