"""Projected gradient descent (Madry et al., 2018), under L∞ or L2.

From a random point of the ε-ball around x, take steps of steepest descent on the cross-entropy,
and project each iterate back onto the ball and onto [0, 1]. PGD takes ε as given, so a bisection
around it finds the smallest ε that succeeds.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from cw_core.baselines.bisection import bisect_epsilon
from cw_core.baselines.losses import OutputKind, compute_loss_gradient
from cw_core.engine.network import Network
from cw_core.engine.problem import (
    DIVISION_EPSILON,
    QUANTIZATION_STEP,
    Candidate,
    Problem,
    compute_l2_norm,
)
from cw_core.engine.search.loop import Search, StepCounter

STEP_COUNT, START_COUNT = 40, 3  # at each ε
RELATIVE_STEP_SIZE = 2.5 / STEP_COUNT  # of ε, so that any start can reach any point of the ball


class State(NamedTuple):
    image: Tensor
    delta: Tensor  # not rounded, so that steps smaller than one level accumulate
    tau: Tensor  # ε, under the name that the trace records


@dataclass(frozen=True)
class _Step:
    output: OutputKind

    def __call__(
        self, network: Network, problem: Problem, state: State, _: StepCounter
    ) -> tuple[State, Tensor]:
        forward = network.forward(problem, state.image)
        g = compute_loss_gradient(problem, forward, self.output)
        direction = g.sign() if problem.norm == "linf" else _normalise(g)
        delta = state.delta - RELATIVE_STEP_SIZE * state.tau * direction
        return _project(problem, delta, state.tau), forward.logits


def _normalise(rows: Tensor) -> Tensor:
    return rows / (compute_l2_norm(rows) + DIVISION_EPSILON)


def _project(problem: Problem, delta: Tensor, epsilon: Tensor) -> State:
    """Project x + `delta` onto the ball of radius `epsilon` (N×1), and then onto [0, 1]."""
    if problem.norm == "linf":
        delta = delta.clamp(-epsilon, epsilon)
    else:
        delta = delta * (epsilon / (compute_l2_norm(delta) + DIVISION_EPSILON)).clamp(max=1)
    image = problem.project_to_feasible_set(problem.x + delta)
    # Rounding stays inside an L∞ ball of whole levels, but could leave an L2 ball.
    rounded = problem.quantize(image) if problem.norm == "linf" else image
    return State(rounded, image - problem.x, epsilon)


def _sample_unit_ball(search: Search, stream_index: int) -> Tensor:
    """Return a uniform point of the unit ball, 1×D. All images of a batch share it."""
    x, generator = search.problem.x, search.create_generator(stream_index)
    value_count = x.shape[1]
    if search.problem.norm == "linf":
        return 2 * torch.rand(1, value_count, generator=generator, dtype=x.dtype).to(x) - 1
    # Dropping two coordinates of a uniform point on a sphere leaves a uniform point in a ball.
    noise = torch.randn(1, value_count + 2, generator=generator, dtype=x.dtype)
    return _normalise(noise)[:, :value_count].to(x)


def run_pgd(search: Search, output: OutputKind) -> Candidate:
    """Return each image's adversarial iterate at the smallest ε or, on failure, its best margin."""
    problem = search.problem
    starts = [_sample_unit_ball(search, index) for index in range(START_COUNT)]

    def attack_at_epsilon(levels: Tensor, is_active: Tensor) -> Candidate:
        epsilon, best = levels * QUANTIZATION_STEP, Candidate.create_empty(problem)
        for start in starts:
            _, candidate = search.run_descent(
                _Step(output),
                _project(problem, epsilon * start, epsilon),
                StepCounter.create(STEP_COUNT + 1),  # a step scores the iterate before it
                is_active=is_active & ~best.is_adversarial,
                should_stop=lambda _rows, _state, best: best.is_adversarial,
            )
            best = best.select_best(candidate)
        return best

    return bisect_epsilon(problem, attack_at_epsilon)
