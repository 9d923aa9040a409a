"""The first attack (Szegedy et al., 2014): box-constrained L-BFGS on c·‖δ‖₂² + cross-entropy.

Here c weights the distance, so the search is for the largest c that succeeds. SciPy's line search
would couple the images of a batch, so they are solved one at a time.
"""

import math

import numpy as np
import torch
lazy from scipy.optimize import Bounds, minimize
lazy from threadpoolctl import threadpool_limits

from cw_core.baselines.losses import OutputKind, compute_cross_entropy
from cw_core.engine.batches import find_rows, replace_rows
from cw_core.engine.device import lock_device
from cw_core.engine.problem import Candidate, dot
from cw_core.engine.search.loop import Search

BINARY_SEARCH_STEPS, MAX_ITERATIONS = 8, 25


def run_lbfgs(search: Search, output: OutputKind) -> Candidate:
    """Return each image's best candidate over the binary search on c."""
    import scipy.optimize  # noqa: F401 (slow to import, and its BLAS must be loaded to be limited)

    best = Candidate.create_empty(search.problem)
    # BLAS threads would contend with those of torch, which makes the attack five times slower.
    with threadpool_limits(1, "blas"):
        for row in find_rows(~best.is_adversarial).split(1):
            best = replace_rows(best, row, _binary_search_c(search.select_rows(row), output))
    return best


def _binary_search_c(search: Search, output: OutputKind) -> Candidate:
    """Scale c by ten until a success and a failure bracket it, then bisect on log c."""
    best = Candidate.create_empty(search.problem)
    c, lower_bound, upper_bound = 1.0, 0.0, math.inf
    for _ in range(BINARY_SEARCH_STEPS):
        is_success, candidate = _minimise_loss(search, c, output)
        best = best.select_best(candidate)
        lower_bound, upper_bound = (c, upper_bound) if is_success else (lower_bound, c)
        if not lower_bound:
            c /= 10
        elif upper_bound == math.inf:
            c *= 10
        else:
            c = math.sqrt(lower_bound * upper_bound)
    return best


def _minimise_loss(search: Search, c: float, output: OutputKind) -> tuple[bool, Candidate]:
    """Return whether the last iterate at this `c` is adversarial, and the best iterate."""
    network, problem = search.network, search.problem
    best = Candidate.create_empty(problem)
    runner_up = (problem.original_logits + problem.other_class_mask).argmax(1, keepdim=True)
    target = problem.class_index if problem.is_targeted else runner_up

    def compute_loss_and_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal best
        image = torch.from_numpy(values).to(problem.x)[None]
        with lock_device(network.device):
            forward = network.forward(problem, image)
            delta = forward.input - problem.x
            loss = c * dot(delta, delta) + compute_cross_entropy(forward.output, target, output)
            gradient = forward.compute_gradient(loss)
        candidate = problem.score_candidate(image, forward.logits, torch.full_like(loss, c))
        best = best.select_best(candidate)
        search.report_progress(torch.zeros_like(search.trace_rows), image, best)
        return float(loss.detach()), gradient[0].cpu().double().numpy()

    solution = minimize(
        compute_loss_and_gradient,
        problem.x[0].cpu().double().numpy(),
        jac=True,
        method="L-BFGS-B",
        bounds=Bounds(0, 1),
        options={"maxiter": MAX_ITERATIONS, "maxfun": 2 * MAX_ITERATIONS},
    )
    logits = network.compute_logits(torch.from_numpy(solution.x).to(problem.x))
    return bool(problem.compute_margin(logits) >= problem.target_margin), best
