"""The fast solver: the paper's three problems in far fewer steps.

It updates c, τ or the set of changed pixels at every step, instead of after every descent. Its
step sizes are normalised by the gradient, so it is invariant to the scale of the logits. If the
problem is quantised, every iterate is an 8-bit image, so a success needs no repair.

All images go through one fixed sequence of runs, and differ only in where they stop. A larger
step budget therefore never gives a worse result.
"""

import math
from collections.abc import Callable, Sequence
from itertools import chain

import torch
from torch import Tensor

from cw_core.attacks.fast import early_stopping
from cw_core.attacks.fast.gradient_sources import SourceSelector
from cw_core.attacks.fast.polishing import polish_l2
from cw_core.attacks.fast.restarts import execute_run, generate_restarts, select_initial_runs
from cw_core.attacks.fast.tuning import (
    DEFAULT_STOPPING,
    INITIAL_RUNS,
    EarlyStoppingConfig,
    RunConfig,
)
from cw_core.baselines.square import run_square
from cw_core.engine.batches import find_rows, replace_rows, select_rows
from cw_core.engine.problem import Candidate, Norm
from cw_core.engine.search.loop import Search
from cw_core.engine.search.runner import Solver

# Given the best candidates and the step counts so far (N×1), returns the images to stop (N×1).
type StopRule = Callable[[Candidate, Tensor], Tensor]


def count_initial_steps(norm: Norm, image_shape: Sequence[int]) -> int:
    """Return the step count of `INITIAL_RUNS`, which is the least that an easy image takes."""
    return sum(run.step_count for run in INITIAL_RUNS.select(image_shape)[norm])


def create_fast_solver(
    norm: Norm,
    image_shape: Sequence[int],
    step_budget: int | None,
    stopping: EarlyStoppingConfig = DEFAULT_STOPPING,
) -> Solver:
    """Return the fast solver, for `run_solver`.

    Args:
        image_shape: C×H×W or N×C×H×W.
        step_budget: the total number of steps, or None for early stopping.
        stopping: the early stopping rule that applies if `step_budget` is None.
    """
    typical_steps = step_budget or (
        count_initial_steps(norm, image_shape) + stopping.max_stalled_steps[1]
    )
    return Solver(
        "fast", lambda search, _: minimise_distance(search, step_budget, stopping), typical_steps
    )


def minimise_distance(
    search: Search,
    step_budget: int | None,
    stopping: EarlyStoppingConfig,
    should_stop: StopRule | None = None,
) -> Candidate:
    """Run the sequence of runs. After each, `should_stop` applies as well as `stopping`."""
    problem, network = search.problem, search.network
    if stopping.is_adaptive and not network.has_gradient:
        return run_square(search, query_count=step_budget)
    initial_runs = select_initial_runs(problem, network.image_shape)
    runs = chain(initial_runs, generate_restarts(problem, stopping.is_thorough))

    best = Candidate.create_empty(problem)
    is_active = ~best.is_adversarial
    selector = SourceSelector(search)
    if stopping.is_adaptive and (network.is_gradient_suspect or stopping.is_thorough):
        selector.check_gradient(is_active, always_add=stopping.is_thorough)
    step_counts, stalled_steps = torch.zeros_like(best.distance), torch.zeros_like(best.distance)
    max_stalled_steps = None
    for run_index, run in enumerate(runs):
        previous_best, candidates = best, []
        for source in selector.sources:
            remaining_steps = ((step_budget or math.inf) - step_counts).clamp(0, run.step_count)
            step_limits = remaining_steps * (is_active & source.is_active)
            # Sources that are being compared start from the same state.
            start = previous_best.select_where(selector.is_undecided & (not run.warm_start), best)
            candidate = _execute_limited_run(source.search, run, start, run_index, step_limits)
            best = best.select_best(candidate)
            candidates.append(candidate)
            step_counts += step_limits
        if not run.warm_start:
            selector.drop_weak_sources(candidates)

        is_active &= ~early_stopping.is_at_minimum_distance(problem, best)
        if should_stop:
            is_active &= ~should_stop(best, step_counts)
        if run_index + 1 == len(initial_runs) and stopping.is_adaptive:
            selector.check_gradient(~best.is_adversarial)
        if step_budget:
            is_active &= step_counts < step_budget
        elif run_index + 1 >= len(initial_runs):
            if max_stalled_steps is None:
                max_stalled_steps = _compute_max_stalled_steps(selector, best, stopping)
            else:
                has_improved = early_stopping.has_improved(problem, previous_best, best, stopping)
                stalled_steps = (stalled_steps + run.step_count).masked_fill(has_improved, 0)
                max_stalled_steps = early_stopping.extend_after_large_gain(
                    max_stalled_steps, previous_best, best, stopping
                )
            is_active &= early_stopping.should_continue(
                problem, best, stalled_steps, max_stalled_steps, step_counts, stopping
            )
        if not is_active.any():
            break
    selector.report_surrogates()
    if not step_budget and stopping.is_adaptive:
        is_stopped = should_stop(best, step_counts) if should_stop else ~best.is_adversarial
        best = polish_l2(search, best, ~is_stopped & ~selector.has_failed_check)
    if not step_budget and len(rows := find_rows(selector.has_failed_check & (best.margin <= 0))):
        best = best.select_best_in_rows(rows, run_square(search.select_rows(rows)))
    return best


def _compute_max_stalled_steps(
    selector: SourceSelector, best: Candidate, stopping: EarlyStoppingConfig
) -> Tensor:
    """Judge each image by the gradient that it follows: the first of its active sources."""
    limits = torch.zeros_like(best.distance)
    is_pending = torch.ones_like(best.is_adversarial)
    for source in selector.sources:
        if len(rows := find_rows(is_pending & source.is_active)):
            search, candidate = source.search.select_rows(rows), select_rows(best, rows)
            limits[rows] = early_stopping.compute_max_stalled_steps(
                search, candidate, stopping
            ).float()
            is_pending[rows] = False
    return limits


def _execute_limited_run(
    search: Search, run: RunConfig, best: Candidate, run_index: int, step_limits: Tensor
) -> Candidate:
    """Return the run's best candidates. Each image takes at most `step_limits` (N×1) steps."""
    candidate = Candidate.create_empty(search.problem)
    for step_limit in sorted(set(step_limits.flatten().tolist()) - {0}):
        rows = find_rows(step_limits == step_limit)
        limited = search.select_rows(rows).with_step_limit(step_limit)
        solution = execute_run(limited, run, select_rows(best, rows), run_index)
        candidate = replace_rows(candidate, rows, solution)
    return candidate
