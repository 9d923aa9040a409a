"""Checks of a gradient against real differences in the margin. Each returns N×1: true if passed."""

from itertools import pairwise

import torch
from torch import Tensor

from cw_core.engine.network import Network
from cw_core.engine.problem import DIVISION_EPSILON, QUANTIZATION_STEP, Problem, dot

# Under L∞, in quantisation steps. BPDA holds only on average, over longer steps.
LOCAL_DISTANCES, BPDA_DISTANCES = (0.5, 2, 5), (16, 40)
MAX_LOCAL_ERROR = 0.5  # relative to the real differences
MAX_PATH_RATIO = 2  # between the integral and the real difference, either way
SIGN_TRIAL_COUNT, MIN_NET_SIGN_AGREEMENT = 12, 4


def check_local_slope(
    network: Network, problem: Problem, distances: tuple[float, ...] = ()
) -> Tensor:
    """Compare the trapezoid rule with real differences, over short steps from x along −g."""
    problem = problem.restrict_to_class(0)  # the maximum over classes would add kinks
    network = network.with_fixed_samples()
    logits, g = network.compute_logits_and_gradient(problem, problem.x)
    direction = -QUANTIZATION_STEP * g / (g.abs().amax(1, keepdim=True) + DIVISION_EPSILON)
    points = [(problem.x, logits, g)]
    default_distances = BPDA_DISTANCES if network.has_non_differentiable_ops else LOCAL_DISTANCES
    for distance in distances or default_distances:
        image = problem.project_to_feasible_set(problem.x + distance * direction)
        points.append((image, *network.compute_logits_and_gradient(problem, image)))
    error, total = torch.zeros_like(problem.target_margin), torch.zeros_like(problem.target_margin)
    for (start, start_logits, start_g), (end, end_logits, end_g) in pairwise(points):
        difference = problem.compute_margin(end_logits) - problem.compute_margin(start_logits)
        error += (dot(start_g + end_g, start - end) / 2 - difference).abs()
        total += difference.abs()
    return error < MAX_LOCAL_ERROR * total


def check_path_integral(
    network: Network, problem: Problem, image: Tensor, point_count: int
) -> Tensor:
    """Compare the gradient's integral from x to the N×D `image` with the change in the margin."""
    network, delta = network.with_fixed_samples(), image - problem.x
    integral = torch.zeros_like(problem.target_margin)
    for index in range(point_count):  # the midpoint rule
        midpoint = problem.x + (index + 0.5) / point_count * delta
        integral -= dot(network.compute_logits_and_gradient(problem, midpoint)[1], delta)
    start, end = (
        problem.compute_margin(network.compute_logits_and_gradient(problem, point)[0])
        for point in (problem.x, image)
    )
    ratio = integral / point_count / (end - start)
    return (ratio > 1 / MAX_PATH_RATIO) & (ratio < MAX_PATH_RATIO)


def check_gradient_sign(network: Network, problem: Problem, image: Tensor) -> Tensor:
    """Test whether −g raises the real margin more than +g does, around the N×D `image`.

    It suits a surrogate, whose magnitude is arbitrary. The trials move disjoint sets of values, so
    an uninformative gradient wins and loses them independently.
    """
    _, g = network.compute_logits_and_gradient(problem, image)
    step_size = (image - problem.x).abs().amax(1, keepdim=True).clamp(min=QUANTIZATION_STEP)
    order = torch.randperm(g.shape[1], generator=torch.Generator().manual_seed(0))
    trial_index = (order % SIGN_TRIAL_COUNT).to(g.device)
    agreement = torch.zeros_like(problem.target_margin)
    for trial in range(SIGN_TRIAL_COUNT):
        step = step_size * g.sign() * (trial_index == trial)
        downhill, uphill = (
            problem.compute_margin(network.predict_logits(problem.project_to_feasible_set(v)))
            for v in (image - step, image + step)
        )
        agreement += (downhill - uphill).sign()
    return agreement >= MIN_NET_SIGN_AGREEMENT
