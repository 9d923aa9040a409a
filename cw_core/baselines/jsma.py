"""The Jacobian saliency map attack (Papernot et al., 2016).

For a pair of values, let α be the pair's gradient of the target's output, and β that of all the
other outputs. Saturate the pair with the largest −α·β among those with α > 0 and β < 0; repeat.
The output is the logits for JSMA-Z, and the probabilities for JSMA-F.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from cw_core import size_policy
from cw_core.baselines.losses import OutputKind
from cw_core.engine.batches import select_rows
from cw_core.engine.network import Network
from cw_core.engine.problem import Candidate, Problem
from cw_core.engine.search.loop import Search, StepCounter
from cw_core.errors import InputError

MAX_STEPS = 400
MAX_PARETO_VALUE_COUNT = 192  # the values among which pairs are scored


class State(NamedTuple):
    image: Tensor
    has_no_pair: Tensor


@dataclass(frozen=True)
class _Step:
    output: OutputKind
    saturation_value: float  # 1 (white) or 0 (black)

    def __call__(
        self, network: Network, problem: Problem, state: State, _: StepCounter
    ) -> tuple[State, Tensor]:
        forward = network.forward(problem, state.image)
        sign = (1 if problem.is_targeted else -1) * (1 if self.saturation_value else -1)
        if self.output == "logits":
            class_logit = problem.gather_class_logit(forward.output)
            alpha = sign * forward.compute_gradient(class_logit, retain_graph=True)
            beta = sign * forward.compute_gradient((1 - problem.class_one_hot) * forward.output)
        else:
            class_probability = problem.gather_class_logit(forward.output.softmax(1))
            alpha = sign * forward.compute_gradient(class_probability)
            beta = -alpha  # probabilities sum to 1
        pair, has_pair = select_best_pair(alpha, -beta, state.image != self.saturation_value)
        saturated = state.image.scatter(1, pair, self.saturation_value)
        return State(torch.where(has_pair, saturated, state.image), ~has_pair), forward.logits


def select_best_pair(a: Tensor, b: Tensor, is_eligible: Tensor) -> tuple[Tensor, Tensor]:
    """Select the eligible p ≠ q that maximise (aₚ + a_q)·(bₚ + b_q), with both factors positive.

    A value that two others dominate in both `a` and `b` is in no best pair. That leaves the first
    two Pareto fronts, a few dozen values, instead of every pair of the image.

    Args:
        a: N×D, α.
        b: N×D, −β.
        is_eligible: N×D, boolean.

    Returns:
        The indices p and q, N×2, and whether such a pair exists, N×1.
    """
    if a.is_mps:  # MPS has no float64, and the products underflow in float32
        pair, has_pair = select_best_pair(a.cpu(), b.cpu(), is_eligible.cpu())
        return pair.to(a.device), has_pair.to(a.device)
    a, b = (values.double().masked_fill(~is_eligible, -math.inf) for values in (a, b))
    a, indices = a.sort(dim=1, descending=True, stable=True)
    b = b.gather(1, indices)
    is_first_front = b >= b.cummax(1).values
    is_second_front = b >= b.masked_fill(is_first_front, -math.inf).cummax(1).values
    is_on_front = is_first_front | is_second_front
    front_order = is_on_front.byte().argsort(dim=1, descending=True, stable=True)
    selected = front_order[:, :MAX_PARETO_VALUE_COUNT]
    a, b, indices = (values.gather(1, selected) for values in (a, b, indices))

    pair_a, pair_b = a[:, :, None] + a[:, None], b[:, :, None] + b[:, None]
    saliency = torch.where((pair_a > 0) & (pair_b > 0), pair_a * pair_b, 0).triu(1)
    max_saliency, flat_index = saliency.flatten(1).max(1, keepdim=True)
    selected_count = selected.shape[1]
    pair = torch.cat([flat_index // selected_count, flat_index % selected_count], 1)
    return indices.gather(1, pair), max_saliency > 0


def run_jsma(search: Search, output: OutputKind) -> Candidate:
    """Saturate to white and, separately, to black. Return the result with fewer changed pixels."""
    if reason := describe_unsupported_shape(search.network.image_shape):
        raise InputError(reason)

    best = Candidate.create_empty(search.problem)

    def should_stop(rows: Tensor, state: State, candidate: Candidate) -> Tensor:
        distance = select_rows(search.problem, rows).compute_distance(state.image)
        return candidate.is_adversarial | state.has_no_pair | (distance >= best.distance[rows])

    for saturation_value in (1.0, 0.0):
        _, candidate = search.run_descent(
            _Step(output, saturation_value),
            State(search.problem.x, torch.zeros_like(best.is_adversarial)),
            StepCounter.create(MAX_STEPS),
            should_stop=should_stop,
            check_interval=2,
        )
        best = best.select_best(candidate)
    return best


def describe_unsupported_shape(shape: Sequence[int]) -> str | None:
    """Return why JSMA cannot run on images of `shape` (C×H×W or N×C×H×W), or None if it can."""
    if size_policy.SUPPORTS_JSMA.select(shape):
        return None
    value_count = math.prod(shape[-3:])
    return (
        f"JSMA cannot run on an image of {value_count:,} values. As published, each step scores "
        f"all {math.comb(value_count, 2):,} pairs of them, and then changes just two."
    )
