"""Measuring the distances of a stochastic model, whose accuracy is a mean over its samples."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from cw_core.attacks.fast.solver import create_fast_solver
from cw_core.attacks.fast.tuning import DEFAULT_STOPPING
from cw_core.engine.gradients.eot import EOTNetwork
from cw_core.engine.problem import Problem
from cw_core.engine.result import Obstacle
from cw_core.engine.search.runner import ProgressCallback, rescale_progress, run_solver
from cw_core.engine.task import Task

# A stochastic model is attacked once per factor, for success rates of about 30% and 90%. Each
# perturbation is then evaluated at every scale, on the same random samples.
MARGIN_STD_FACTORS = (-0.5, 1.3)
PERTURBATION_SCALES = (0.25, 0.4, 0.55, 0.7, 0.8, 0.9, 1, 1.1, 1.2, 1.35, 1.6, 2.2)


def attack_stochastic_model(
    task: Task, on_step: ProgressCallback | None
) -> tuple[Tensor, Tensor, tuple[Obstacle, ...]]:
    """Return the images that fool half of the samples (N×D), `draws` (N×K), and the obstacles.

    An attacker cannot observe the model's randomness, so every candidate image is scored on all K
    samples.
    """
    network, problem = task.network, task.problem
    assert isinstance(network, EOTNetwork)
    stopping = DEFAULT_STOPPING._replace(is_adaptive=task.adaptive)
    solver = create_fast_solver(problem.norm, network.image_shape, None, stopping)
    candidates = [problem.x]
    for run_index, factor in enumerate(MARGIN_STD_FACTORS):
        run_task = task._replace(
            network=replace(network, margin_std_factor=factor), retry_on_rejection=False
        )
        on_run_step = rescale_progress(on_step, run_index, 1, len(MARGIN_STD_FACTORS), 0)
        result = run_solver(solver, run_task, on_step=on_run_step)
        delta = result.delta.flatten(1).to(problem.x)
        candidates += [_apply_scaled_delta(problem, delta, scale) for scale in PERTURBATION_SCALES]

    sample_count = network.sample_counts.confirmation

    def count_misclassifications(images: Tensor) -> Tensor:
        sampler = network.sampler.with_seed(task.seed + 1)
        logits = network.sample_logits(network.original_model, images, sample_count, sampler)
        predictions = logits.argmax(2)
        is_error = predictions != problem.class_index.T
        if problem.reject_class is not None and images is not problem.x:
            is_error &= predictions != problem.reject_class
        return is_error.sum(0)

    error_counts = torch.stack([count_misclassifications(images) for images in candidates])
    thresholds = torch.arange(sample_count, device=error_counts.device)
    exceeds_threshold = error_counts[..., None] > thresholds  # candidates×N×K
    stacked = torch.stack(candidates)
    draws, indices = problem.compute_distance(stacked).where(exceeds_threshold, math.inf).min(0)
    median_indices = indices[None, :, (sample_count - 1) // 2, None]
    return stacked.take_along_dim(median_indices, 0)[0], draws, result.obstacles


def _apply_scaled_delta(problem: Problem, delta: Tensor, scale: float) -> Tensor:
    """Return x + `scale`·δ. Under L0, `scale` < 1 keeps that top fraction of pixels."""
    if problem.norm == "l0" and scale < 1:
        magnitude = problem.sum_channels(delta.abs())
        rank = magnitude.argsort(1, descending=True).argsort(1)
        is_kept = rank < scale * (magnitude > 0).sum(1, keepdim=True)
        delta, scale = delta * problem.repeat_channels(is_kept), 1
    return problem.quantize((problem.x + scale * delta).clamp(0, 1))
