"""Measuring the distances of a deterministic model: the fast solver, the audit and refinement."""

import math

import torch
from torch import Tensor

from cw_core import size_policy
from cw_core.attacks.fast.refinement import refine_with_square
from cw_core.attacks.fast.solver import create_fast_solver, minimise_distance
from cw_core.attacks.fast.tuning import EVALUATION_STOPPING, NAIVE_STOPPING
from cw_core.engine.batches import find_rows, replace_rows, select_rows
from cw_core.engine.problem import Candidate
from cw_core.engine.result import Obstacle
from cw_core.engine.search.loop import Search
from cw_core.engine.search.runner import ProgressCallback, run_solver
from cw_core.engine.task import Task
from cw_core.evaluation.epsilons import DecisionRule, Epsilons
from cw_core.evaluation.self_checks import is_beaten_by_audit, run_audit, select_checked_images


def attack_deterministic_model(
    task: Task, epsilons: Epsilons, on_step: ProgressCallback | None
) -> tuple[Tensor, Tensor, tuple[Obstacle, ...], Tensor]:
    """Return the images (N×D), distances (N×1), obstacles, and where the audit won (N×1)."""
    problem = task.problem
    stopping = EVALUATION_STOPPING[problem.norm] if task.adaptive else NAIVE_STOPPING
    solver = create_fast_solver(problem.norm, task.network.image_shape, None, stopping)
    is_beaten = torch.zeros_like(problem.target_margin, dtype=torch.bool)

    def solve_and_record(search: Search, _c: Tensor) -> Candidate:
        best, is_beaten[search.task_rows] = _solve_and_audit(search, epsilons, trust_gradient=True)
        return best

    # A misclassified image needs no attack, however small its margin.
    is_misclassified = problem.original_logits.argmax(1, keepdim=True) != problem.class_index
    success_margin = problem.success_margin.masked_fill(is_misclassified, -math.inf)
    task = task._replace(problem=problem._replace(success_margin=success_margin))
    audited_solver = solver._replace(solve=solve_and_record) if task.adaptive else solver
    result = run_solver(audited_solver, task, on_step=on_step)
    adversarial = result.adversarial.flatten(1).to(problem.x)
    distance = result.distance.nan_to_num(math.inf).to(problem.x)[:, None]
    return adversarial, distance, result.obstacles, is_beaten


def _solve_and_audit(
    search: Search, epsilons: Epsilons, trust_gradient: bool
) -> tuple[Candidate, Tensor]:
    """Return the best candidates, and the mask (N×1) of those that the audit clearly improved.

    An image that is decided as robust gets a short audit. If that gains anything, the decision was
    premature, and the image is solved again without `trust_gradient`.
    """
    problem, image_shape = search.problem, search.network.image_shape
    rule = None if epsilons is None else DecisionRule(search, epsilons, trust_gradient)
    should_stop = rule.is_decided if rule else None
    best = minimise_distance(search, None, EVALUATION_STOPPING[problem.norm], should_stop)
    is_decided = is_fooled = torch.zeros_like(best.is_adversarial)
    if rule:
        is_decided, is_fooled = rule.is_decided(best), rule.is_fooled(best)

    audited = best
    for is_selected, query_counts in (
        (~is_decided, size_policy.AUDIT_QUERY_COUNT),
        (is_decided & ~is_fooled, size_policy.SHORT_AUDIT_QUERY_COUNT),
    ):
        if len(rows := find_rows(is_selected)):
            query_count = query_counts.select(image_shape)
            audit = run_audit(search.select_rows(rows), select_rows(best, rows), query_count)
            audited = audited.select_best_in_rows(rows, audit)
    has_gained = audited.distance < best.distance
    refined = refine_with_square(search, audited, has_gained & ~is_decided, should_stop)
    is_beaten = is_beaten_by_audit(problem, best.distance, refined.distance)
    if len(rows := find_rows(has_gained & is_decided)):
        retry, was_beaten = _solve_and_audit(search.select_rows(rows), epsilons, False)
        # A retry that stopped at its first success says nothing of the gradient's best distance.
        is_robust = select_checked_images(retry.distance, epsilons)
        was_beaten |= is_robust & is_beaten_by_audit(
            problem, retry.distance, refined.distance[rows]
        )
        refined = refined.select_best_in_rows(rows, retry)
        is_beaten = replace_rows(is_beaten, rows, was_beaten)
    return refined, is_beaten
