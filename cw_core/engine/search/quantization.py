"""Discretisation: round to 8 bits and, where that undoes the attack, repair it greedily."""

import torch
from torch import Tensor

from cw_core.engine.batches import find_rows, select_rows
from cw_core.engine.network import Network
from cw_core.engine.problem import QUANTIZATION_STEP, Problem, quantize_to_8_bit

MAX_REPAIR_COUNT = 60
MIN_COST = 1e-9  # the cost assigned to a move that does not increase the distance


def quantize_and_repair(
    network: Network, problem: Problem, unrounded: Tensor, is_adversarial: Tensor
) -> Tensor:
    """Return `unrounded` (N×D) on the 8-bit grid, repaired where it `is_adversarial` (N×1)."""
    image = problem.quantize(unrounded)
    rows = find_rows(is_adversarial & (image != unrounded).any(1, keepdim=True))
    for attempt in range(MAX_REPAIR_COUNT):
        if not len(rows):
            break
        subproblem = select_rows(problem, rows)
        logits, g = network.compute_logits_and_gradient(subproblem, image[rows])
        margin = subproblem.compute_margin(logits)
        # The first-order estimate overstates the gain, so each attempt asks for a larger one.
        required_gain = (subproblem.target_margin - margin) * 1.15**attempt
        repaired = _apply_cheapest_moves(subproblem, image[rows], g, required_gain)
        failed_rows = find_rows(margin < subproblem.target_margin)
        rows = rows[failed_rows]
        image[rows] = repaired[failed_rows]
    return image


def _apply_cheapest_moves(
    problem: Problem, image: Tensor, g: Tensor, required_gain: Tensor
) -> Tensor:
    """Move values by 1/255 along −g, in order of gain per cost, up to `required_gain` in margin."""
    moved = quantize_to_8_bit((image - QUANTIZATION_STEP * g.sign()).clamp(0, 1))
    gain = g * (image - moved)
    before, after = (image - problem.x).abs(), (moved - problem.x).abs()
    if problem.norm == "l2":
        cost = after**2 - before**2
    elif problem.norm == "linf":
        cost = (after > before.amax(1, keepdim=True) + QUANTIZATION_STEP / 2).float()
    else:
        cost = problem.repeat_channels(problem.sum_channels(before) < QUANTIZATION_STEP / 2).float()
    order = (gain / cost.clamp(min=MIN_COST)).argsort(dim=1, descending=True, stable=True)
    sorted_gain = gain.gather(1, order)
    is_selected = (sorted_gain.cumsum(1) - sorted_gain < required_gain) & (sorted_gain > 0)
    return torch.where(torch.zeros_like(is_selected).scatter_(1, order, is_selected), moved, image)
