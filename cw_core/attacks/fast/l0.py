"""Fast L0: the paper's pixel elimination in a few large rounds, then top-k support updates.

Each round of elimination freezes most of the remaining pixels. After a failed round, it returns to
the last successful set of pixels and halves the fraction to freeze.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from cw_core.attacks.fast import l2
from cw_core.attacks.fast.optimiser import create_ema_weights
from cw_core.attacks.fast.top_k import minimise_support
from cw_core.attacks.fast.tuning import L0_WITH_ELIMINATION, L2, Elimination, RunConfig
from cw_core.attacks.paper.l0 import compute_contributions, freeze_pixels
from cw_core.engine.problem import Candidate
from cw_core.engine.search.loop import Search


def minimise_l0(search: Search, start: Tensor, best: Candidate, run: RunConfig) -> Candidate:
    """Return the best candidate of one run from the N×D image `start`.

    The run may begin with more pixels than `best` has, so that a restart finds its own success.
    """
    problem = search.problem
    if run.elimination_rounds:
        is_first_run = not search.recorder.step_count
        start, initial = eliminate_pixels(search, start, run.elimination_rounds, is_first_run)
    else:
        logits = search.network.compute_confirmation_logits(problem, start)
        initial = problem.score_candidate(start, logits)
    # The c of elimination does not apply to the result of the top-k stage.
    initial = initial._replace(c=initial.c * math.nan)
    top_k_steps = run.step_count - run.elimination_rounds * Elimination.STEPS_PER_ROUND
    return minimise_support(search, start, initial, best, run._replace(step_count=top_k_steps))


def eliminate_pixels(
    search: Search, image: Tensor, round_count: int, record_rounds: bool
) -> tuple[Tensor, Candidate]:
    """Return the N×D image from which to continue, and the best candidate.

    Args:
        image: N×D, the starting point.
        record_rounds: whether to add the rounds to the trace, which shows one elimination only.
    """
    problem, step_count = search.problem, Elimination.STEPS_PER_ROUND
    schedule = l2.Schedule(
        delta_decay=torch.full((step_count,), Elimination.DELTA_DECAY),
        softmax_temperature=torch.full((step_count,), Elimination.SOFTMAX_TEMPERATURE),
        overshoot=torch.full((step_count,), Elimination.OVERSHOOT),
        gradient_ema_weight=create_ema_weights(L2.GRADIENT_EMA_WEIGHT, step_count),
    )
    config = L0_WITH_ELIMINATION.select(search.network.image_shape)
    freeze_fraction = torch.full_like(problem.target_margin, config.initial_freeze_fraction)
    allowed = successful_allowed = problem.get_pixel_mask()
    successful_score = torch.zeros_like(allowed, dtype=image.dtype)
    state, best = l2.create_state(problem, image), Candidate.create_empty(problem)
    for _ in range(round_count):
        masked_problem = problem._replace(mask=problem.repeat_channels(allowed))
        initial_state = l2.create_state(problem, masked_problem.project_to_feasible_set(image))
        initial_state = initial_state._replace(use_sign_gradient=state.use_sign_gradient)
        state, candidate = replace(search, problem=masked_problem).run_descent(
            l2.take_sign_phase_step, initial_state, schedule, low_precision_steps=step_count
        )
        best = best.select_best(candidate)
        is_success, has_succeeded = candidate.is_adversarial, best.is_adversarial
        score = compute_contributions(search, candidate.image)
        if record_rounds:
            search.record_round(has_succeeded, allowed, score, candidate)

        # Until its first success, an image continues its descent with every pixel allowed.
        fallback_image = torch.where(has_succeeded, image, state.continuous_image)
        image = torch.where(is_success, candidate.image, fallback_image)
        successful_allowed = torch.where(is_success, allowed, successful_allowed)
        successful_score = torch.where(is_success, score, successful_score)
        reduced_fraction = freeze_fraction * Elimination.FREEZE_BACKOFF
        freeze_fraction = reduced_fraction.where(has_succeeded & ~is_success, freeze_fraction)
        allowed_count = successful_allowed.sum(1, keepdim=True)
        freeze_count = (freeze_fraction * allowed_count).ceil().minimum(allowed_count - 1)
        allowed = freeze_pixels(successful_allowed, successful_score, freeze_count * has_succeeded)
    return image, best
