"""The checks that an attack must pass before its failure counts as robustness."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from cw_core import size_policy
from cw_core.baselines.square import run_square
from cw_core.engine.batches import find_rows, select_rows
from cw_core.engine.gradients.checks import check_gradient_sign, check_path_integral
from cw_core.engine.problem import Candidate, Problem
from cw_core.engine.result import Obstacle
from cw_core.engine.search.loop import Search
from cw_core.engine.task import Task
from cw_core.evaluation.epsilons import Epsilons, find_robust_epsilon

CHECKS = {
    "unbounded": "the unbounded-attack check (no adversarial image was found at any distance)",
    "gradient": "the gradient check (no gradient predicts real differences in the margin)",
    "audit": "the gradient-free audit (random search came clearly nearer than the gradient did)",
}
# The audit fails if it is nearer by both of these. It often gains a little on robust networks.
MIN_AUDIT_GAIN = 0.2  # relative
MIN_AUDIT_PIXEL_GAIN = 3  # under L0
MAX_FAILED_FRACTION = 0.1  # of the checked images: any more, and none of them is trusted
MAX_ISOLATED_WIN_FRACTION = 0.03  # of the attacked images


def run_audit(search: Search, best: Candidate, query_count: int) -> Candidate:
    """Return the best of Square, just below the distances of `best`, and of the grey image.

    Square queries the caller's model. The grey image lies within 0.5 of every image under L∞.
    """
    network, problem = search.network, search.problem
    network = replace(network, search_model=network.original_model, proxy=None, graph_cache=None)
    audit = run_square(
        search.with_network(network), upper_bound=best.distance, query_count=query_count
    )
    grey = problem.quantize(torch.full_like(problem.x, 0.5))
    return audit.select_best(problem.score_candidate(grey, network.predict_logits(grey)))


def is_beaten_by_audit(problem: Problem, distance: Tensor, audit_distance: Tensor) -> Tensor:
    """Return whether `audit_distance` is clearly below the gradient attack's. Both are N×1."""
    is_beaten = audit_distance < (1 - MIN_AUDIT_GAIN) * distance
    if problem.norm == "l0":
        is_beaten &= audit_distance <= distance - MIN_AUDIT_PIXEL_GAIN
    return is_beaten


def check_gradients(task: Task, adversarial: Tensor, is_selected: Tensor) -> Tensor:
    """Return N×1, false for the selected images on which no gradient predicts the real margin.

    The model's own gradient must integrate to the change in the margin from x to `adversarial`
    (N×D). A surrogate only approximates it, and must predict the sign of changes.
    """
    network = task.network
    point_count = size_policy.PATH_INTEGRAL_POINT_COUNT.select(network.image_shape)
    is_valid = ~is_selected
    # A certified network is flat over most of the path, and can need more points for the rest.
    for count in (point_count, 4 * point_count)[: 1 if network.has_non_differentiable_ops else 2]:
        if not network.proxy and len(rows := find_rows(~is_valid)):
            problem = select_rows(task.problem, rows)
            is_valid[rows] = check_path_integral(network, problem, adversarial[rows], count)
    if is_valid.all():
        return is_valid
    approximations = list(network.surrogates.values())
    if network.has_non_differentiable_ops:
        approximations = [*dict.fromkeys([network, network.alternative]), *approximations]
    for approximation in approximations:
        if len(rows := find_rows(~is_valid)):
            problem = approximation.adapt_problem(select_rows(task.problem, rows))
            is_valid[rows] = check_gradient_sign(approximation, problem, adversarial[rows])
    return is_valid


def select_checked_images(distance: Tensor, epsilons: Epsilons) -> Tensor:
    """Return the mask of the images that could count as robust, and so get the self-checks."""
    if epsilons is None:
        return distance > 0
    return (find_robust_epsilon(distance, epsilons) > 0).to(distance.device)


def find_broken_images(
    failed_checks: Sequence[str], distance: Tensor, epsilons: Epsilons
) -> tuple[Tensor, list[Obstacle]]:
    """Return N booleans, and an obstacle that names each failed check if any of them is true.

    An image is broken if it failed a check. If too many did, all the checked images are. The audit
    wins on about 1% of a certified network's images, whose distances it then corrects. Such
    isolated wins break nothing.
    """
    counts = Counter(filter(None, failed_checks))
    has_failed = torch.tensor([bool(name) for name in failed_checks], device=distance.device)
    is_checked = select_checked_images(distance, epsilons) | has_failed
    attacked_count = int((distance > 0).sum())
    max_win_count = min(max(1, MAX_ISOLATED_WIN_FRACTION * attacked_count), attacked_count - 1)
    are_isolated_wins = counts.total() == counts["audit"] <= max_win_count
    broken = torch.tensor([name not in ("", "audit") for name in failed_checks]).to(is_checked)
    if counts.total() > MAX_FAILED_FRACTION * is_checked.sum() and not are_isolated_wins:
        broken = is_checked
    if not (broken_count := int(broken.sum())):
        return broken, []
    failures = " and ".join(f"{n} failed {CHECKS[name]}" for name, n in sorted(counts.items()))
    mitigation = f"the attack cannot be trusted on {broken_count}, which do not count as robust"
    if broken_count == int(is_checked.sum()):
        mitigation = "that casts doubt on the whole run, so no image counts as robust"
    return broken, [Obstacle("broken", f"Of {len(distance)} images, {failures}", mitigation)]
