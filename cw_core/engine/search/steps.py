"""Several steps of any solver as one function of tensors, which CUDA can replay as a graph."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from cw_core.engine.network import Network
from cw_core.engine.problem import Candidate, Problem


class HasImage(Protocol):
    """A solver's state: a named tuple with a row per image. Fields `c` and `tau` are traced."""

    @property
    def image(self) -> Tensor: ...


# Given a state and this step's row of the schedule, a step returns the next state and the logits of
# the given state's image. It branches with torch.where, and never synchronises with the host.
type Step[State, Schedule] = Callable[[Network, Problem, State, Schedule], tuple[State, Tensor]]


class Iterates(NamedTuple):
    """S consecutive iterates of N images. `image` is S×N×D, and the other fields are S×N×1."""

    image: Tensor
    distance: Tensor
    margin: Tensor
    c: Tensor
    tau: Tensor

    def select_best(self, is_eligible: Tensor) -> Candidate:
        """Return the nearest iterate where `is_eligible` (S×N×1), or else the largest margin."""
        distance = self.distance.where(is_eligible, math.inf)
        is_nearest = (distance == distance.amin(0)) & ~self.margin.isnan()
        step_index = self.margin.where(is_nearest, -math.inf).argmax(0, keepdim=True)
        fields = self.image, distance, self.margin, self.c
        return Candidate(*(field.take_along_dim(step_index, 0)[0] for field in fields))


def run_steps[State: HasImage](
    network: Network, step: Step[State, Any], problem: Problem, state: State, schedule: Any
) -> tuple[State, Iterates]:
    """Apply `step` once for each row of `schedule`, a named tuple of tensors of length S."""
    nan, history = torch.full_like(problem.target_margin, math.nan), []
    for values in zip(*(column.unbind() for column in schedule), strict=True):
        previous = state
        state, logits = step(network, problem, previous, schedule._make(values))
        history.append(
            (previous.image, logits, getattr(previous, "c", nan), getattr(previous, "tau", nan))
        )
    image, logits, c, tau = map(torch.stack, zip(*history, strict=True))
    distance, margin = problem.compute_distance(image), problem.compute_margin(logits)
    return state, Iterates(image, distance, margin, c, tau)
