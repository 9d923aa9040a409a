"""The sequence of runs: where each starts, and which norm and class it attacks."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import Tensor

from cw_core.attacks.fast import l0, l2, linf
from cw_core.attacks.fast.tuning import (
    INITIAL_RUNS,
    MANY_CLASS_COUNT,
    MANY_CLASS_RUNS,
    RESTART_RUNS,
    Restarts,
    RunConfig,
)
from cw_core.engine.problem import Candidate, Problem, compute_l2_norm
from cw_core.engine.search.loop import Search

_MINIMISERS = {"l2": l2.minimise_l2, "linf": linf.minimise_linf, "l0": l0.minimise_l0}


def select_initial_runs(problem: Problem, image_shape: Sequence[int]) -> tuple[RunConfig, ...]:
    """Return the runs that every image of `problem` gets."""
    runs = INITIAL_RUNS.select(image_shape)[problem.norm]
    if problem.is_targeted or problem.original_logits.shape[1] < MANY_CLASS_COUNT:
        return runs
    return *runs, MANY_CLASS_RUNS[problem.norm]


def generate_restarts(problem: Problem, target_each_class: bool) -> Iterator[RunConfig]:
    """Yield the endless sequence of runs that follows the initial ones.

    With `target_each_class`, the first restarts alternate with runs against a single class.
    """
    other_class_count = min(Restarts.MAX_CLASS_RANK, int((problem.other_class_mask[0] == 0).sum()))
    for rank, run in enumerate(itertools.cycle(RESTART_RUNS[problem.norm]), 1):
        yield run
        if target_each_class and rank < other_class_count:
            yield RunConfig(Restarts.SINGLE_CLASS_STEP_COUNT, class_rank=rank)


def execute_run(search: Search, run: RunConfig, best: Candidate, run_index: int) -> Candidate:
    """Return the best candidate of this run alone.

    Args:
        best: the best candidate of the earlier runs, for the warm start and the initial bounds.
        run_index: the run's position in the sequence, which seeds its noise.
    """
    start = _sample_start(search, run, best, run_index)
    if run.class_rank is not None:
        search = replace(search, problem=search.problem.restrict_to_class(run.class_rank))
    if run.temperature_scale != 1:
        logit_std = run.temperature_scale * search.problem.logit_std
        search = replace(search, problem=search.problem._replace(logit_std=logit_std))
    if run.init_norm:
        init_run = RunConfig(int(Restarts.INIT_NORM_FRACTION * run.step_count))
        remaining_steps = search.remaining_steps - init_run.step_count
        init_search = replace(search, problem=search.problem._replace(norm=run.init_norm))
        empty = Candidate.create_empty(search.problem)
        start = _MINIMISERS[run.init_norm](init_search, start, empty, init_run).image
        search = search.with_step_limit(remaining_steps)
        run = run._replace(step_count=run.step_count - init_run.step_count)
    return _MINIMISERS[search.problem.norm](search, start, best, run)


def _sample_start(search: Search, run: RunConfig, best: Candidate, run_index: int) -> Tensor:
    x = search.problem.x
    start = best.image if run.warm_start else x
    if run.noise_std or run.relative_noise_std:
        best_norm = compute_l2_norm(best.image - x)
        noise_std = run.noise_std + run.relative_noise_std * best_norm / x.shape[1] ** 0.5
        min_std = Restarts.MIN_NOISE_STD if search.problem.is_quantized else 0
        noise_std = noise_std.clamp(min_std, Restarts.MAX_NOISE_STD)
        start = start + noise_std * search.sample_noise(run_index)
    return search.problem.quantize(search.problem.project_to_feasible_set(start))
