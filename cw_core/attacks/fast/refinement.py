"""Refining a result by random search, where the gradient alone stops short.

Robust training under L∞ leaves inactive ReLUs, behind which whole regions of the image have no
gradient. Square changes such regions at once, and a short descent then improves on its result.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from cw_core.attacks.fast.early_stopping import count_nonlinearity_signs, is_at_minimum_distance
from cw_core.attacks.fast.restarts import execute_run
from cw_core.attacks.fast.tuning import Refinement
from cw_core.baselines.square import run_square
from cw_core.engine.batches import find_rows, select_rows
from cw_core.engine.problem import Candidate
from cw_core.engine.search.loop import Search


def refine_with_square(
    search: Search,
    best: Candidate,
    has_gained: Tensor,
    should_stop: Callable[[Candidate], Tensor] | None = None,
) -> Candidate:
    """Return `best`, improved by rounds of Square and descent until they stop gaining.

    Args:
        has_gained: N×1, the images on which Square has already beaten the gradient. Under L∞, those
            with signs of nonlinearity are refined too.
        should_stop: given the best candidates, returns the images that need no further round.
    """
    problem, network = search.problem, search.network
    is_active = has_gained
    # A gradient that a surrogate has replaced says nothing of the network's nonlinearity.
    is_replaced = any(obstacle.kind == "surrogate" for obstacle in search.obstacles)
    is_affordable = Refinement.IS_AFFORDABLE.select(network.image_shape)
    if problem.norm == "linf" and is_affordable and not is_replaced:
        smooth_network = replace(network, has_non_differentiable_ops=False)  # judge by the gradient
        is_active = is_active | (count_nonlinearity_signs(smooth_network, problem, best) >= 2)
    stalled_rounds = torch.zeros_like(best.distance)
    for round_index in range(1, Refinement.MAX_ROUND_COUNT + 1):
        is_active = is_active & best.is_adversarial & ~is_at_minimum_distance(problem, best)
        if should_stop:
            is_active = is_active & ~should_stop(best)
        if not len(rows := find_rows(is_active)):
            break
        subsearch, previous = search.select_rows(rows), select_rows(best, rows)
        sampled = run_square(
            subsearch, upper_bound=previous.distance, start=previous.image,
            query_count=Refinement.QUERY_COUNT, stream_index=round_index,
            shrink_factor=Refinement.SHRINK_FACTOR,
        )  # fmt: skip
        start = previous.select_best(sampled)._replace(image=sampled.image)
        descended = execute_run(subsearch, Refinement.DESCENT, start, round_index)
        old_distance = best.distance
        best = best.select_best_in_rows(rows, sampled.select_best(descended))
        has_improved = best.distance < (1 - Refinement.MIN_RELATIVE_IMPROVEMENT) * old_distance
        stalled_rounds = (stalled_rounds + 1).masked_fill(has_improved, 0)
        is_active = is_active & (stalled_rounds < Refinement.MAX_STALLED_ROUND_COUNT)
    return best
