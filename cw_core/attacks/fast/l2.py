"""Fast L2: projected gradient descent on ‖δ‖₂² + c·f, with c recomputed at every step.

A gradient step of size η/2 is δ ← (1 − η)·δ − (η·c/2)·g, where g = ∇f. The first term decays δ.
c is a Lagrange multiplier, so we take the c whose step along −g ends just past the decision
boundary if f is linear.

An adversarially trained model is far from linear: a few pixels hold most of g, and their gradient
vanishes as soon as they move. Early in a run, an image that keeps failing by a wide margin
therefore follows a damped sign of g, which moves all its pixels about equally. Its decay η is
also reduced for as long as it fails.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from cw_core.attacks.fast.optimiser import create_ema_weights, normalize_elementwise
from cw_core.attacks.fast.tuning import L2, RunConfig
from cw_core.engine.batches import select_rows
from cw_core.engine.network import Network
from cw_core.engine.problem import (
    DIVISION_EPSILON,
    Candidate,
    Problem,
    compute_l2_norm,
    dot,
)
from cw_core.engine.search.loop import Search


class State(NamedTuple):
    image: Tensor
    continuous_image: Tensor  # `image` before quantisation
    g: Tensor  # an exponential moving average
    step_size: Tensor  # of the last step along −g
    failure_count: Tensor  # consecutive steps that were not adversarial
    use_sign_gradient: Tensor
    c: Tensor  # averaged over the steps that make up δ


class Schedule(NamedTuple):
    """One value per step, for each of the constants in `tuning.L2`."""

    delta_decay: Tensor
    softmax_temperature: Tensor
    overshoot: Tensor
    gradient_ema_weight: Tensor


def create_state(problem: Problem, start: Tensor) -> State:
    """Return the state at the N×D image `start`."""
    zeros = torch.zeros_like(start[:, :1])
    return State(
        image=problem.quantize(start),
        continuous_image=start,
        g=0 * start,
        step_size=zeros + L2.INITIAL_STEP_SIZE,
        failure_count=zeros,
        use_sign_gradient=zeros > 0,
        c=zeros,
    )


def take_step(
    network: Network,
    problem: Problem,
    state: State,
    schedule: Schedule,
    is_sign_phase: bool = False,
) -> tuple[State, Tensor]:
    """Return the next state, and the logits of `state.image`.

    Images can switch to the sign of the gradient, and follow it, only if `is_sign_phase`.
    """
    x, use_sign = problem.x, state.use_sign_gradient
    logits, gradient = network.compute_logits_and_gradient(
        problem, state.image, schedule.softmax_temperature
    )
    margin_deficit = problem.target_margin - problem.compute_margin(logits)
    ema_weight = schedule.gradient_ema_weight.masked_fill(use_sign, L2.SIGN_GRADIENT_EMA_WEIGHT)
    g = state.g.lerp(gradient, ema_weight)
    g_norm = compute_l2_norm(g) + DIVISION_EPSILON
    unit_g = direction = g / g_norm
    if is_sign_phase:
        keeps_failing = state.failure_count >= L2.SIGN_MIN_FAILURE_COUNT
        use_sign = use_sign | (keeps_failing & (margin_deficit > problem.logit_std))
        signs = normalize_elementwise(unit_g, unit_g.abs(), L2.SIGN_DAMPING)
        direction = torch.where(use_sign, signs / (dot(signs, unit_g) + DIVISION_EPSILON), unit_g)

    failure_penalty = L2.DECAY_REDUCTION_PER_FAILURE * state.failure_count * use_sign
    eta = schedule.delta_decay / (1 + failure_penalty)
    decayed = state.continuous_image.lerp(x, eta)
    failure_count = (state.failure_count + 1).masked_fill(margin_deficit <= 0, 0)
    # The distance to cover along −g: to the boundary, plus what the decay lost, plus the overshoot.
    delta_along_g = dot(unit_g, x - state.continuous_image)
    overshoot = schedule.overshoot * (failure_count + 1)
    required_distance = margin_deficit / g_norm + delta_along_g * (eta + overshoot)

    # The box clips part of a step. Measure the fraction that remains at the last step size.
    trial_image = (decayed - state.step_size * direction).clamp(0, 1)
    unclipped_fraction = dot(unit_g, decayed - trial_image) / state.step_size + L2.CLIPPING_EPSILON
    step_size = required_distance / unclipped_fraction
    step_size = step_size.maximum(L2.MIN_STEP_SIZE_RATIO * state.step_size)
    step_size = step_size.clamp(L2.MIN_STEP_SIZE, L2.MAX_STEP_SIZE_PER_VALUE * x.shape[1] ** 0.5)

    continuous_image = (decayed - step_size * direction).clamp(0, 1)
    image = problem.quantize(continuous_image)
    c = state.c - eta * state.c + 2 * step_size / g_norm
    return State(image, continuous_image, g, step_size, failure_count, use_sign, c), logits


# One object, since step functions are keys of the CUDA graph cache.
take_sign_phase_step = partial(take_step, is_sign_phase=True)


def minimise_l2(search: Search, start: Tensor, _best: Candidate, run: RunConfig) -> Candidate:
    """Return the best candidate of one run from the N×D image `start`."""
    step_count, fraction = run.step_count, run.schedule_fraction
    schedule = Schedule(
        delta_decay=L2.DELTA_DECAY.compute_values(step_count, fraction),
        softmax_temperature=L2.SOFTMAX_TEMPERATURE.compute_values(step_count, fraction),
        overshoot=run.overshoot_scale * L2.OVERSHOOT.compute_values(step_count, fraction),
        gradient_ema_weight=create_ema_weights(L2.GRADIENT_EMA_WEIGHT, step_count),
    )
    sign_phase_steps = round(L2.SIGN_PHASE_FRACTION * step_count)
    state, sign_phase_best = search.run_descent(
        take_sign_phase_step,
        create_state(search.problem, start),
        select_rows(schedule, slice(sign_phase_steps)),
        low_precision_steps=run.low_precision_steps,
    )
    _, final_phase_best = search.run_descent(
        take_step,
        state,
        select_rows(schedule, slice(sign_phase_steps, None)),
        low_precision_steps=run.low_precision_steps - sign_phase_steps,
    )
    return sign_phase_best.select_best(final_phase_best)
