"""Finishing an L2 descent that ended before it reached a local minimum.

At a minimum of ‖δ‖₂ on the decision boundary, δ is parallel to −g. Where the boundary is strongly
curved, as at a large κ on a photo, the runs end far from that, and small steps still gain a lot.
"""

from torch import Tensor, cosine_similarity

from cw_core.attacks.fast.restarts import execute_run
from cw_core.attacks.fast.tuning import L2, Polishing
from cw_core.engine.batches import find_rows, select_rows
from cw_core.engine.problem import DIVISION_EPSILON, Candidate
from cw_core.engine.search.loop import Search


def polish_l2(search: Search, best: Candidate, is_selected: Tensor) -> Candidate:
    """Return `best`, with the selected (N×1) unconverged rows improved by runs of small steps."""
    problem, network = search.problem, search.network
    is_active = is_selected & best.is_adversarial
    is_applicable = problem.norm == "l2" and Polishing.IS_ENABLED.select(network.image_shape)
    if not (is_applicable and is_active.any()):
        return best
    _, g = network.compute_logits_and_gradient(problem, best.image, L2.SOFTMAX_TEMPERATURE.final)
    cosine = cosine_similarity(g, problem.x - best.image, eps=DIVISION_EPSILON)[:, None]
    is_active &= cosine < Polishing.MIN_COSINE
    for run_index in range(Polishing.MAX_RUN_COUNT):
        if not len(rows := find_rows(is_active)):
            break
        previous_distance, start = best.distance, select_rows(best, rows)
        polished = execute_run(search.select_rows(rows), Polishing.RUN, start, run_index)
        best = best.select_best_in_rows(rows, polished)
        is_active &= best.distance < Polishing.GAIN_RATIO * previous_distance
    return best
