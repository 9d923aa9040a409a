"""Fast L∞: projected gradient descent on f inside |δᵢ| ≤ τ, with τ recomputed at every step.

Projection replaces the paper's penalty Σ(|δᵢ| − τ)⁺, so there is no c. To first order, a unit
increase of τ lowers f by ‖g‖₁. That estimates how much τ must grow after a failure, or may shrink
after a success. A level is one quantisation step, 1/255.
"""

import math
from typing import NamedTuple

from torch import Tensor

from cw_core.attacks.fast.optimiser import Moments, create_ema_weights
from cw_core.attacks.fast.tuning import MIN_DISTANCE_THRESHOLDS, Linf, RunConfig
from cw_core.engine.network import Network
from cw_core.engine.problem import (
    DIVISION_EPSILON,
    QUANTIZATION_STEP,
    Candidate,
    Problem,
    dot,
)
from cw_core.engine.search.loop import Search


class State(NamedTuple):
    image: Tensor
    unit_delta: Tensor  # δ/τ, before quantisation
    moments: Moments
    continuous_tau: Tensor
    tau: Tensor  # `continuous_tau`, rounded up to an integer number of levels if quantised
    best_distance: Tensor  # ∞ until the first success


class Schedule(NamedTuple):
    """One value per step, for each of the constants in `tuning.Linf`."""

    step_size: Tensor
    softmax_temperature: Tensor
    tau_rate: Tensor
    gradient_ema_weight: Tensor
    square_ema_weight: Tensor


def take_step(
    network: Network, problem: Problem, state: State, schedule: Schedule
) -> tuple[State, Tensor]:
    """Return the next state, and the logits of `state.image`."""
    x = problem.x
    logits, g = network.compute_logits_and_gradient(
        problem, state.image, schedule.softmax_temperature
    )
    margin_deficit = problem.target_margin - problem.compute_margin(logits)
    distance = problem.compute_distance(state.image).where(margin_deficit <= 0, math.inf)
    best_distance = state.best_distance.minimum(distance)
    moments = state.moments.add_gradient(
        g, schedule.gradient_ema_weight, schedule.square_ema_weight
    )

    # ‖g‖₁, over the values that the box [0, 1] allows to move along −g.
    one_level_image = (x - QUANTIZATION_STEP * moments.mean.sign()).clamp(0, 1)
    slope = dot(moments.mean, x - one_level_image) / QUANTIZATION_STEP + DIVISION_EPSILON
    tau_change = (schedule.tau_rate * margin_deficit / slope).clamp(max=Linf.MAX_TAU_INCREASE)
    if problem.is_quantized:
        min_increase: Tensor | float = Linf.MIN_TAU_INCREASE
        min_tau, max_tau = Linf.MIN_TAU, best_distance - Linf.MIN_IMPROVEMENT
    else:
        min_increase = Linf.REAL_MIN_GROWTH * state.continuous_tau
        min_tau, max_tau = Linf.REAL_MIN_TAU, best_distance * (1 - Linf.REAL_MIN_IMPROVEMENT)
    tau_change = tau_change.where(best_distance < math.inf, tau_change.clamp(min=min_increase))
    continuous_tau = (
        (state.continuous_tau + tau_change)
        .maximum(state.continuous_tau * Linf.MIN_TAU_RATIO)
        .minimum(max_tau)
        .clamp(min_tau, 1)
    )
    tau = (continuous_tau * 255).ceil() / 255 if problem.is_quantized else continuous_tau

    direction = moments.compute_direction(Linf.DAMPING)
    unit_delta = (state.unit_delta - schedule.step_size * direction).clamp(-1, 1)
    continuous_image = (x + tau * unit_delta).clamp(0, 1)
    image, unit_delta = problem.quantize(continuous_image), (continuous_image - x) / tau
    return State(image, unit_delta, moments, continuous_tau, tau, best_distance), logits


def minimise_linf(search: Search, start: Tensor, best: Candidate, run: RunConfig) -> Candidate:
    """Return the best candidate of one run from the N×D image `start`.

    Where `best` is adversarial, every step tries to improve on its distance.
    """
    problem, step_count, fraction = search.problem, run.step_count, run.schedule_fraction
    tau = best.distance.nan_to_num(posinf=0)
    min_tau = QUANTIZATION_STEP if problem.is_quantized else Linf.REAL_MIN_TAU
    unit_delta = ((start - problem.x) / tau.clamp(min=min_tau)).clamp(-1, 1)
    moments = Moments.create_zeros(start)
    state = State(problem.quantize(start), unit_delta, moments, tau, tau, best.distance)
    schedule = Schedule(
        step_size=Linf.STEP_SIZE.compute_values(step_count, fraction),
        softmax_temperature=Linf.SOFTMAX_TEMPERATURE.compute_values(step_count, fraction),
        tau_rate=Linf.TAU_RATE.compute_values(step_count, fraction),
        gradient_ema_weight=create_ema_weights(Linf.GRADIENT_EMA_WEIGHT, step_count),
        square_ema_weight=create_ema_weights(Linf.SQUARE_EMA_WEIGHT, step_count),
    )
    _, run_best = search.run_descent(
        take_step,
        state,
        schedule,
        should_stop=_is_within_one_level if problem.is_quantized else None,
        low_precision_steps=run.low_precision_steps,
    )
    return run_best


def _is_within_one_level(_rows: Tensor, _state: State, best: Candidate) -> Tensor:
    return best.distance < MIN_DISTANCE_THRESHOLDS["linf"]
