"""The L0 attack (Section VI-B).

Start with every pixel allowed. Run the L2 attack on the allowed pixels, warm-started from the last
solution. With g = ∇f, the product gᵢ·δᵢ is pixel i's contribution to the attack: freeze the pixels
with the smallest |gᵢ·δᵢ|, and repeat until the L2 attack fails. c doubles on failure, up to MAX_C.
"""

import math

import torch
from torch import Tensor

from cw_core.attacks.paper import l2
from cw_core.attacks.paper.descent import State, minimise_loss
from cw_core.attacks.paper.settings import Paper
from cw_core.engine.problem import Candidate
from cw_core.engine.search.loop import Search

INITIAL_C, MAX_C = 1e-3, 2e6


def solve_l0(search: Search, settings: Paper, fixed_c: Tensor | None) -> Candidate:
    """Return the best candidate. With an N×1 `fixed_c`, each image stops at its first failure."""
    best, image = Candidate.create_empty(search.problem), search.get_initial_images()
    allowed = search.problem.get_pixel_mask()
    c = torch.full_like(best.c, INITIAL_C) if fixed_c is None else fixed_c
    max_c = MAX_C if fixed_c is None else fixed_c

    while (is_active := (c <= max_c) & allowed.any(1, keepdim=True)).any():
        last_state, candidate = minimise_loss(
            search, settings, l2.compute_loss, image, c,
            allowed=allowed, is_active=is_active, should_stop=_is_adversarial,
        )  # fmt: skip
        best = best.select_best(candidate)
        is_success = candidate.is_adversarial
        image = torch.where(is_success, candidate.image, last_state.image)
        c = torch.where(is_success, c, 2 * c)

        score = compute_contributions(search, candidate.image)
        search.record_round(is_active & (is_success | (c > max_c)), allowed, score, candidate)
        n = allowed.sum(1, keepdim=True)
        freeze_count = torch.maximum(0.3 * n.sqrt(), settings.least_share * n).ceil()
        allowed = torch.where(is_success, freeze_pixels(allowed, score, freeze_count), allowed)
    return best


def compute_contributions(search: Search, image: Tensor) -> Tensor:
    """Return |gᵢ·δᵢ| for each pixel of the N×D `image`, as N×pixels.

    g is the gradient of the unclamped margin, since that of the hinge f is zero on success.
    """
    problem = search.problem
    _, g = search.network.compute_logits_and_gradient(problem, image)
    return problem.sum_channels(g * (image - problem.x)).abs()


def freeze_pixels(allowed: Tensor, score: Tensor, freeze_count: Tensor) -> Tensor:
    """Return `allowed` without its `freeze_count` lowest-scoring pixels.

    Args:
        allowed: N×pixels, boolean.
        score: N×pixels.
        freeze_count: N×1.
    """
    rank = score.masked_fill(~allowed, math.inf).argsort(dim=1, stable=True).argsort(dim=1)
    return allowed & (rank >= freeze_count)


def _is_adversarial(_rows: Tensor, _state: State, best: Candidate) -> Tensor:
    return best.is_adversarial
