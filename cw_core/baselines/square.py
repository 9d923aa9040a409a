"""Square (Andriushchenko et al., 2020): random search that needs only the model's outputs.

Each query changes one square window of δ, and keeps the change unless the margin falls. As
published, L∞ sets the window to ±ε. Our L2 adds a constant to it and rescales δ, and our L0
saturates it and drops other pixels at random. ε shrinks after each success, and grows until the
first, so that the attack returns a distance.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from cw_core import size_policy
from cw_core.baselines.losses import OutputKind
from cw_core.engine.network import Network
from cw_core.engine.problem import (
    DIVISION_EPSILON,
    QUANTIZATION_STEP,
    Candidate,
    Problem,
    compute_l2_norm,
)
from cw_core.engine.search.loop import Search

# The window's area, as a fraction of the image, at the first query and at the last.
WINDOW_FRACTIONS = {"linf": (0.3, 0.004), "l2": (0.15, 0.003), "l0": (0.001, 0.0)}
L2_STEP_FRACTION = 0.35  # of ε: the norm of the change in one window
SHRINK_FACTOR = 0.97  # of ε, after a success
GROWTH_QUERY_FRACTION = 0.3  # of the queries: with no success, ε reaches its maximum after these
SEED_STREAM = -1000  # apart from those of the restarts


class State(NamedTuple):
    image: Tensor  # the proposal to query
    accepted_delta: Tensor
    accepted_margin: Tensor
    tau: Tensor  # ε
    growth: Tensor  # ε's factor per query: 1 once there is an upper bound on the distance


class Schedule(NamedTuple):
    """The random choices of each query, which all images share."""

    top: Tensor
    left: Tensor
    side: Tensor
    signs: Tensor  # one per channel
    phase: Tensor  # L0: seeds the choice of the pixels to drop


@dataclass(frozen=True)
class _Step:
    output: OutputKind
    shrink_factor: float

    def __call__(
        self, network: Network, problem: Problem, state: State, schedule: Schedule
    ) -> tuple[State, Tensor]:
        with torch.no_grad():
            logits = network(problem, state.image)
        is_success = problem.compute_margin(logits) >= problem.target_margin
        margin = problem.compute_margin(logits if self.output == "logits" else logits.softmax(1))
        # Ties are accepted, so that the search is a random walk where the output is constant.
        is_accepted = is_success | (margin >= state.accepted_margin)
        delta = torch.where(is_accepted, state.image - problem.x, state.accepted_delta)
        margin = margin.where(is_accepted, state.accepted_margin).masked_fill(is_success, -math.inf)
        smaller = _shrink_radius(problem, problem.compute_distance(state.image), self.shrink_factor)
        larger = (state.tau * state.growth).clamp(max=_get_max_radius(problem))
        tau, growth = smaller.where(is_success, larger), state.growth.masked_fill(is_success, 1)
        image = _propose_image(problem, network.image_shape, delta, tau, schedule)
        return State(image, delta, margin, tau, growth), logits


def _get_max_radius(problem: Problem) -> float:
    value_count = problem.x.shape[1]
    radii = {"linf": 1, "l2": value_count**0.5, "l0": value_count / problem.channel_count}
    return float(radii[problem.norm])


def _shrink_radius(problem: Problem, distance: Tensor, factor: float) -> Tensor:
    """Return an ε below `distance`, by at least the smallest possible difference."""
    smaller = factor * distance
    if problem.norm == "l0":
        return smaller.floor().clamp(min=1)
    if problem.norm == "linf" and problem.is_quantized:
        return (smaller * 255).floor().clamp(min=1) / 255
    return smaller


def _propose_image(
    problem: Problem, image_shape: tuple[int, ...], delta: Tensor, tau: Tensor, choice: Schedule
) -> Tensor:
    """Return x + δ with one window changed, projected to a norm of at most `tau` (N×1)."""
    x, (_, height, width) = problem.x, image_shape
    rows, columns = (torch.arange(length, device=x.device) for length in (height, width))
    in_rows = (rows >= choice.top) & (rows < choice.top + choice.side)
    in_columns = (columns >= choice.left) & (columns < choice.left + choice.side)
    window = (in_rows[:, None] & in_columns).view(1, -1)
    pattern = (choice.signs[:, None] * window).view(1, -1)

    def apply_pattern(signs: Tensor) -> Tensor:
        if problem.norm == "linf":
            proposal = tau * signs.where(signs != 0, delta.sign())
        elif problem.norm == "l2":
            proposal = delta + L2_STEP_FRACTION * tau * signs / compute_l2_norm(signs)
        else:
            proposal = signs.where(signs != 0, delta)
        return problem.project_to_feasible_set(x + proposal)

    image = apply_pattern(pattern)
    is_changed = (problem.repeat_channels(window) & ((image - x - delta).abs() > 1e-6)).any(1, True)
    image = image.where(is_changed, apply_pattern(-pattern))  # do not waste the query
    if problem.norm == "l2":
        scale = tau / (compute_l2_norm(image - x) + DIVISION_EPSILON)
        image = problem.project_to_feasible_set(x + scale * (image - x))
    elif problem.norm == "l0":
        is_used = problem.sum_channels((image - x).abs()) > 0
        keys = (torch.arange(height * width, device=x.device) * choice.phase).sin() * 1e3 % 1
        priority = (keys + window).where(is_used, -1)
        is_kept = priority.argsort(dim=1, descending=True, stable=True).argsort(1) < tau.floor()
        image = image.where(problem.repeat_channels(is_kept), x)
    return problem.quantize(image)


def run_square(
    search: Search,
    output: OutputKind = "logits",
    *,
    upper_bound: Tensor | None = None,
    start: Tensor | None = None,
    query_count: int | None = None,
    stream_index: int = 0,
    shrink_factor: float = SHRINK_FACTOR,
) -> Candidate:
    """Return the nearest adversarial image that `query_count` queries find.

    Args:
        upper_bound: N×1, a known distance, just below which the search starts; ∞ if there is none.
        start: N×D. The default is the published one, x plus vertical stripes.
        stream_index: selects the random numbers.
        shrink_factor: multiplies ε after each success.
    """
    problem, shape = search.problem, search.network.image_shape
    x, (channel_count, height, width) = problem.x, shape
    query_count = query_count or size_policy.SQUARE_QUERY_COUNT.select(shape)
    generator = search.create_generator(SEED_STREAM - stream_index)

    def sample_uniform(*size: int) -> Tensor:
        return torch.rand(size, generator=generator, dtype=torch.float32)

    first, last = (max(1, f * height * width) ** 0.5 for f in WINDOW_FRACTIONS[problem.norm])
    progress = torch.linspace(0, 1, query_count, dtype=torch.float32).sqrt()
    side = (first * (last / first) ** progress).round().clamp(max=min(height, width))
    schedule = Schedule(
        top=(sample_uniform(query_count) * (height - side + 1)).floor(),
        left=(sample_uniform(query_count) * (width - side + 1)).floor(),
        side=side,
        signs=2 * sample_uniform(query_count, channel_count).round() - 1,
        phase=1 + sample_uniform(query_count),
    )

    max_radius = _get_max_radius(problem)
    min_radius = 1 if problem.norm == "l0" else QUANTIZATION_STEP * max_radius
    growth = (max_radius / min_radius) ** (1 / (GROWTH_QUERY_FRACTION * query_count))
    if upper_bound is None:
        upper_bound = torch.full_like(problem.target_margin, math.inf)
    is_bounded = upper_bound.isfinite()
    tau = _shrink_radius(problem, upper_bound, shrink_factor).where(is_bounded, min_radius)
    if start is None:
        stripes = 2 * sample_uniform(channel_count, 1, width).round() - 1
        start = x + stripes.expand(shape).reshape(1, -1).to(x) * (problem.norm == "linf")
    image = _propose_image(
        problem, shape, start - x, tau, Schedule(*(c[-1].to(x) for c in schedule))
    )
    state = State(
        image, image - x, torch.full_like(tau, -math.inf), tau,
        torch.full_like(tau, growth).masked_fill(is_bounded, 1),
    )  # fmt: skip
    return search.run_descent(_Step(output, shrink_factor), state, schedule)[1]
