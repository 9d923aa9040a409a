"""The L2 attack (Section VI-A).

    minimise ‖δ‖₂² + c·f(x + δ)

for the smallest c that succeeds (Section V-A): multiply c by ten until it does, then bisect.
"""

import math

import torch
from torch import Tensor

from cw_core.attacks.paper.descent import State, minimise_loss
from cw_core.attacks.paper.settings import Paper
from cw_core.engine.problem import Candidate, compute_l2_norm
from cw_core.engine.search.loop import Search


def compute_loss(delta: Tensor, f: Tensor, c: Tensor, _tau: Tensor) -> Tensor:
    """Return ‖δ‖₂² + c·f."""
    return (delta**2).sum(1, keepdim=True) + c * f


def solve_l2(search: Search, settings: Paper, fixed_c: Tensor | None) -> Candidate:
    """Return the best candidate of all restarts. An N×1 `fixed_c` replaces the search on c."""
    best = Candidate.create_empty(search.problem)
    for restart in range(1 + settings.restarts):
        start = sample_start(search, best, restart) if restart else search.get_initial_images()
        if fixed_c is None:
            candidate = binary_search_c(search, settings, start)
        elif settings.patience:
            candidate = minimise_with_early_stopping(search, settings, start, fixed_c)
        else:
            _, candidate = minimise_loss(search, settings, compute_loss, start, fixed_c)
        best = best.select_best(candidate)
    return best


def binary_search_c(search: Search, settings: Paper, start: Tensor) -> Candidate:
    """Return the best candidate over `settings.searches` values of c, each run from `start`."""
    best = Candidate.create_empty(search.problem)
    c = torch.full_like(best.c, settings.first_c)
    lower_bound, upper_bound = torch.zeros_like(c), torch.full_like(c, math.inf)
    for _ in range(settings.searches):
        candidate = minimise_with_early_stopping(search, settings, start, c)
        search.recorder.add_c_trial(search.trace_rows, c, candidate.distance)
        best = best.select_best(candidate)
        upper_bound = torch.where(candidate.is_adversarial, c, upper_bound)
        lower_bound = torch.where(candidate.is_adversarial, lower_bound, c)
        c = torch.where(upper_bound.isfinite(), (lower_bound + upper_bound) / 2, 10 * c)
    return best


def minimise_with_early_stopping(
    search: Search, settings: Paper, start: Tensor, c: Tensor
) -> Candidate:
    """Run one descent that stops when the loss has stalled, as in the authors' code.

    The loss is checked every `settings.patience` steps or, if that is 0, ten times per descent.
    """
    previous_loss = torch.full_like(c, math.inf)

    def has_stalled(rows: Tensor, state: State, _best: Candidate) -> Tensor:
        is_stalled = state.loss > previous_loss[rows] - 1e-4 * state.loss.abs()
        previous_loss[rows] = state.loss
        return is_stalled

    interval = settings.patience or max(1, settings.steps // 10)
    _, best = minimise_loss(
        search, settings, compute_loss, start, c, should_stop=has_stalled, check_interval=interval
    )
    return best


def sample_start(search: Search, best: Candidate, restart: int) -> Tensor:
    """Return a uniform sample from the ball around x whose radius r is the best distance so far.

    `restart` is the restart's number, which seeds the sample.
    """
    x, direction = search.problem.x, search.sample_noise(restart)
    u = float(torch.rand((), generator=search.create_generator(-restart)))
    r = best.distance.nan_to_num(posinf=1.0)
    delta = u ** (1 / x.shape[1]) * r * direction / compute_l2_norm(direction)
    return torch.clamp(x + delta, 0, 1)
