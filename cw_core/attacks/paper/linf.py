"""The L∞ attack (Section VI-C).

The gradient of ‖δ‖∞ is non-zero only at the largest |δᵢ|, so descent on it oscillates. Instead,

    minimise c·f(x + δ) + Σ (|δᵢ| − τ)⁺

τ starts at 1 and shrinks by a factor of 0.9 whenever an attack with every |δᵢ| < τ is found. Each
descent is warm-started from the last one. c doubles on failure, and the search ends above MAX_C.
"""

from dataclasses import replace

import torch
from torch import Tensor

from cw_core.attacks.paper.descent import State, minimise_loss
from cw_core.attacks.paper.settings import Paper
from cw_core.engine.problem import QUANTIZATION_STEP, Candidate
from cw_core.engine.search.loop import Search

INITIAL_C, MAX_C = 1e-5, 20.0
TAU_DECAY = 0.9


def compute_loss(delta: Tensor, f: Tensor, c: Tensor, tau: Tensor) -> Tensor:
    """Return c·f + Σ (|δᵢ| − τ)⁺."""
    return c * f + (delta.abs() - tau).relu().sum(1, keepdim=True)


def solve_linf(search: Search, settings: Paper, fixed_c: Tensor | None) -> Candidate:
    """Return the best candidate. With an N×1 `fixed_c`, each image stops at its first failure."""
    best, image = Candidate.create_empty(search.problem), search.get_initial_images()
    tau = torch.ones_like(best.c)
    c, max_c = (INITIAL_C * tau, MAX_C) if fixed_c is None else (fixed_c, fixed_c)

    while (is_active := (c <= max_c) & (tau > TAU_DECAY * QUANTIZATION_STEP)).any():
        last_state, candidate = minimise_loss(
            search, halve_learning_rate(settings), compute_loss, image, c,
            tau=tau, is_active=is_active, should_stop=_is_within_tau,
        )  # fmt: skip
        best = best.select_best(candidate)
        is_success = candidate.distance <= tau
        image = torch.where(is_success, candidate.image, last_state.image)
        tau = torch.where(is_success, TAU_DECAY * candidate.distance, tau)
        c = torch.where(is_success, c, 2 * c)
    return best


def halve_learning_rate(settings: Paper) -> Paper:
    """Return `settings` for an L∞ descent, which the authors' code runs at half the L2 rate."""
    return replace(settings, learning_rate=settings.learning_rate / 2)


def _is_within_tau(_rows: Tensor, state: State, best: Candidate) -> Tensor:
    return best.distance <= state.tau
