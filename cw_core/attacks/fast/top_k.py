"""The second stage of fast L0, which is ours and not the paper's: top-k support updates.

Elimination cannot restore a pixel that it froze by mistake. Here every pixel has a proposed value
and a saliency at every step. The k highest-scoring pixels form the support of δ, and the pixel
budget k shrinks after each success. The trace marks these rounds as `swapping`.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from cw_core.attacks.fast.optimiser import Moments, create_ema_weights
from cw_core.attacks.fast.tuning import (
    L0_WITH_ELIMINATION,
    L0_WITHOUT_ELIMINATION,
    MIN_DISTANCE_THRESHOLDS,
    L0Config,
    RunConfig,
    TopK,
)
from cw_core.attacks.paper.l0 import compute_contributions
from cw_core.engine.batches import find_rows, select_rows
from cw_core.engine.network import Network
from cw_core.engine.problem import (
    DIVISION_EPSILON,
    Candidate,
    Problem,
    compute_l2_norm,
)
from cw_core.engine.search.loop import Search


class State(NamedTuple):
    image: Tensor
    proposal: Tensor  # N×D, the value that each pixel takes when it is in the support
    moments: Moments
    saliency: Tensor  # N×pixels, an exponential moving average of −g·δ for the proposed δ
    pixel_budget: Tensor  # k
    support: Tensor  # N×pixels, true for the top k
    streak: Tensor  # consecutive successes (+) or failures (−); each enlarges the next change of k
    best_distance: Tensor  # the fewest pixels of a success so far


class Schedule(NamedTuple):
    """One value per step, for the constants in `L0Config` and `TopK`."""

    step_size: Tensor
    softmax_temperature: Tensor
    budget_decay: Tensor
    magnitude_bonus: Tensor
    saliency_ema_weight: Tensor
    gradient_ema_weight: Tensor
    square_ema_weight: Tensor


@dataclass(frozen=True)
class Step:
    config: L0Config

    def __call__(
        self, network: Network, problem: Problem, state: State, schedule: Schedule
    ) -> tuple[State, Tensor]:
        """Return the next state, and the logits of `state.image`."""
        config, x, pixel_count = self.config, problem.x, state.saliency.shape[1]
        logits, g = network.compute_logits_and_gradient(
            problem, state.image, schedule.softmax_temperature
        )
        g = g / (compute_l2_norm(g) + DIVISION_EPSILON)
        moments = state.moments.add_gradient(
            g, schedule.gradient_ema_weight, schedule.square_ema_weight
        )

        step_size = schedule.step_size
        if config.step_scaling_threshold < math.inf:
            budget_threshold = config.step_scaling_threshold * pixel_count**0.5
            step_size = step_size * (budget_threshold / state.pixel_budget).clamp(max=1).sqrt()
        proposal = state.proposal.lerp(x, TopK.PROPOSAL_DECAY * step_size)
        if config.inactive_decay:
            inactive_decay = problem.repeat_channels(config.inactive_decay * (~state.support).to(x))
            proposal = proposal.lerp(x, inactive_decay)
        proposal = (proposal - step_size * moments.compute_direction(config.damping)).clamp(0, 1)

        lookahead_image = proposal.lerp((moments.mean < 0).float(), config.lookahead)
        step_saliency = problem.sum_channels(g * (x - lookahead_image))
        saliency = state.saliency.lerp(step_saliency, schedule.saliency_ema_weight)
        score = saliency + schedule.magnitude_bonus * problem.sum_channels((proposal - x).abs())
        if problem.mask is not None:
            score = score.where(problem.get_pixel_mask(), -math.inf)

        budget, streak, best_distance = self._update_budget(
            problem, state, logits, schedule.budget_decay
        )
        support = _select_top_k(score, budget)
        image = problem.quantize(torch.where(problem.repeat_channels(support), proposal, x))
        state = State(image, proposal, moments, saliency, budget, support, streak, best_distance)
        return state, logits

    def _update_budget(
        self, problem: Problem, state: State, logits: Tensor, budget_decay: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the next `pixel_budget`, `streak` and `best_distance`, each N×1.

        The budget grows after a failure. It shrinks after a success, and by more if the margin
        exceeds the target margin.
        """
        margin, distance = problem.compute_margin(logits), problem.compute_distance(state.image)
        is_success = margin >= problem.target_margin
        best_distance = state.best_distance.minimum(distance.where(is_success, math.inf))
        streak = torch.where(is_success, state.streak.relu() + 1, state.streak.clamp(max=0) - 1)
        budget_decay = budget_decay * streak.abs().sqrt()

        surplus = (margin - problem.target_margin) / (margin - problem.original_margin)
        shrink_factor = 1 - budget_decay.maximum(TopK.SURPLUS_FRACTION * surplus)
        shrink_factor = shrink_factor.clamp(min=TopK.MIN_BUDGET_RATIO)
        smaller_budget = shrink_factor * state.pixel_budget.minimum(distance)
        growth_factor = torch.where(
            best_distance < math.inf, 1 + TopK.REGROWTH_RATIO * budget_decay, TopK.INITIAL_GROWTH
        )
        larger_budget = state.pixel_budget * growth_factor.clamp(max=self.config.max_budget_growth)
        budget = torch.where(is_success, smaller_budget, larger_budget).minimum(best_distance - 1)
        return budget.nan_to_num(1).clamp(1, state.saliency.shape[1]), streak, best_distance


def _select_top_k(score: Tensor, k: Tensor) -> Tensor:
    """Return a mask of the `k` (N×1) highest values in each row of `score` (N×pixels)."""
    # On a CPU, reading k saves most of the sort. A CUDA graph cannot read it back.
    max_k = int(k.max()) if k.is_cpu else score.shape[1]
    return score >= score.topk(max_k).values.gather(1, k.long() - 1)


def minimise_support(
    search: Search, start: Tensor, initial: Candidate, best: Candidate, run: RunConfig
) -> Candidate:
    """Return the best of `initial` and the iterates of one run.

    Args:
        start: N×D, the initial proposal.
        initial: the candidate at `start`, which need not be adversarial.
        best: the best candidate of the earlier runs. Each improvement on it is traced as a round.
    """
    problem = search.problem
    configs = L0_WITH_ELIMINATION if run.elimination_rounds else L0_WITHOUT_ELIMINATION
    config = configs.select(search.network.image_shape)
    recorded_distance = best.distance.where(best.is_adversarial, initial.distance)

    def record_improvements(rows: Tensor, candidate: Candidate) -> None:
        if len(improved := find_rows(candidate.distance < recorded_distance[rows])):
            rows, candidate = rows[improved], select_rows(candidate, improved)
            row_search = search.select_rows(rows)
            support = problem.sum_channels((candidate.image - row_search.problem.x).abs()) > 0
            score = compute_contributions(row_search, candidate.image)
            row_search.record_round(
                candidate.is_adversarial, support, score, candidate, swapping=True
            )
            recorded_distance[rows] = candidate.distance

    def record_and_check_stop(rows: Tensor, _state: State, candidate: Candidate) -> Tensor:
        record_improvements(rows, candidate)
        return candidate.distance < MIN_DISTANCE_THRESHOLDS["l0"]

    _, run_best = search.run_descent(
        Step(config),
        _create_state(problem, start, initial, best),
        _create_schedule(config, run, value_count=start.shape[1]),
        should_stop=record_and_check_stop,
        check_interval=TopK.RECORD_INTERVAL,
        low_precision_steps=run.low_precision_steps,
    )
    run_best = initial.select_best(run_best)
    record_improvements(torch.arange(len(start), device=start.device), run_best)
    return run_best


def _create_state(problem: Problem, start: Tensor, initial: Candidate, best: Candidate) -> State:
    saliency = torch.zeros_like(problem.sum_channels(start))
    budget = initial.distance.minimum(TopK.INITIAL_BUDGET_FACTOR * best.distance)
    budget = budget.clamp(1, TopK.MAX_INITIAL_BUDGET_FACTOR * saliency.shape[1] ** 0.5)
    return State(
        image=problem.quantize(start),
        proposal=start,
        moments=Moments.create_zeros(start),
        saliency=saliency,
        pixel_budget=budget,
        support=saliency > 0,
        streak=0 * budget,
        best_distance=initial.distance,
    )


def _create_schedule(config: L0Config, run: RunConfig, value_count: int) -> Schedule:
    step_count, fraction = run.step_count, run.schedule_fraction
    magnitude_bonus = config.magnitude_bonus.compute_values(step_count, fraction)
    saliency_ema_weight = config.saliency_ema_weight.compute_values(step_count, fraction)
    return Schedule(
        step_size=config.step_size.compute_values(step_count, fraction),
        softmax_temperature=config.softmax_temperature.compute_values(step_count, fraction),
        budget_decay=config.budget_decay.compute_values(step_count, fraction),
        magnitude_bonus=magnitude_bonus / value_count**0.5,
        saliency_ema_weight=create_ema_weights(saliency_ema_weight, step_count),
        gradient_ema_weight=create_ema_weights(config.gradient_ema_weight, step_count),
        square_ema_weight=create_ema_weights(TopK.SQUARE_EMA_WEIGHT, step_count),
    )
