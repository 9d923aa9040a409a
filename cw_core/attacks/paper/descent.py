"""One gradient descent at one value of c (Section V-B).

    minimise over w:  loss(δ, f(x + δ), c, τ),  where x + δ = box.to_image(w)

Each attack supplies its own loss. Only the L∞ loss uses τ.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from cw_core.attacks.paper.boxes import BOXES
from cw_core.attacks.paper.objectives import OBJECTIVES
from cw_core.attacks.paper.optimisers import OPTIMISERS, update_moments
from cw_core.attacks.paper.settings import Paper
from cw_core.engine.network import Network
from cw_core.engine.problem import Candidate, Problem
from cw_core.engine.search.loop import Search, StepCounter, StopCondition

type LossFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # of δ, f(x + δ), c and τ


class State(NamedTuple):
    image: Tensor  # x + δ
    w: Tensor  # the optimised variable
    m: Tensor  # the optimiser's first moment
    v: Tensor  # the optimiser's second moment
    loss: Tensor
    c: Tensor
    tau: Tensor
    allowed: Tensor  # true for the values that may change


@dataclass(frozen=True)
class Step:
    settings: Paper
    compute_loss: LossFunction

    def __call__(
        self, network: Network, problem: Problem, state: State, counter: StepCounter
    ) -> tuple[State, Tensor]:
        """Take one optimiser step. Return the next state, and the logits Z before the step."""
        x, c, tau, allowed = problem.x, state.c, state.tau, state.allowed
        box, f = BOXES[self.settings.box], OBJECTIVES[self.settings.objective].f

        w = state.w.detach().requires_grad_()
        x_prime = torch.where(allowed, box.to_image(w), x)
        Z = network(problem, box.clip(x_prime))
        loss = self.compute_loss(x_prime - x, f(problem, Z), c, tau)
        (g,) = torch.autograd.grad(loss.sum(), w)

        m, v = update_moments(g, state.m, state.v)
        direction = OPTIMISERS[self.settings.optimiser](g, m, v, counter.step_number)
        w = box.project(state.w - self.settings.learning_rate * direction)

        image = torch.where(allowed, box.to_image(w), x).clamp(0, 1)
        return State(image, w, m, v, loss.detach(), c, tau, allowed), Z.detach()


def minimise_loss(
    search: Search,
    settings: Paper,
    compute_loss: LossFunction,
    start: Tensor,
    c: Tensor,
    *,
    tau: Tensor | None = None,
    allowed: Tensor | None = None,
    is_active: Tensor | None = None,
    should_stop: StopCondition[State] | None = None,
    check_interval: int | None = None,
) -> tuple[State, Candidate]:
    """Run one descent with a fresh optimiser. Return its last state and its best iterate.

    Args:
        start: N×D, the initial x + δ.
        c: N×1.
        tau: N×1, the threshold of the L∞ loss.
        allowed: N×pixels, true for the pixels that may change. None allows the problem's mask.
        is_active: N×1, true for the images to optimise. None optimises all of them.
        should_stop: returns which of the running images to stop before `settings.steps`.
        check_interval: the number of steps between calls of `should_stop`.
    """
    problem = search.problem
    allowed = problem.repeat_channels(problem.get_pixel_mask() if allowed is None else allowed)
    start = torch.where(allowed, start, problem.x)
    zeros, unset = torch.zeros_like(start), torch.full_like(c, math.nan)
    w = BOXES[settings.box].to_variable(start)
    state = State(start, w, zeros, zeros, unset, c, unset if tau is None else tau, allowed)
    return search.run_descent(
        Step(settings, compute_loss),
        state,
        StepCounter.create(settings.steps),
        is_active=is_active,
        should_stop=should_stop,
        check_interval=check_interval,
    )
