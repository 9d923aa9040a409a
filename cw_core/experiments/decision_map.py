"""Evaluate a model's decision regions on a plane through x and x′."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cw_core import size_policy
from cw_core.engine.result import Result
from cw_core.engine.search.runner import ProgressCallback
from cw_core.engine.task import enable_autograd
from cw_core.errors import InputError
from cw_core.experiments.probing import ResultProbe

_ZERO_TOLERANCE = 1e-4  # a smaller L2 distance is treated as rounding error


@dataclass(frozen=True)
class DecisionMap:
    """Logits on a grid. Coordinates are signed L2 offsets from x, parallel and orthogonal to δ."""

    results: tuple[Result, ...]  # the attack, and the second attack if there is one
    has_random_axis: bool  # whether the orthogonal direction is random
    parallel_coordinates: Tensor
    orthogonal_coordinates: Tensor
    logits: Tensor  # classes×orthogonal×parallel, of images clipped to [0, 1]
    image_coordinates: Tensor  # (1 + results)×2, of x and each x′; all are points of the grid
    trajectory: Tensor  # frames×2: the optimiser's iterates, projected onto the plane


@enable_autograd()
def compute_decision_map(
    model: nn.Module,
    result: Result,
    second_result: Result | None = None,
    on_step: ProgressCallback | None = None,
) -> DecisionMap:
    """Evaluate `model` on the plane spanned by δ and a second direction.

    Args:
        model: the model that was attacked.
        result: an attack on one image, whose δ is the first direction.
        second_result: another attack on that image, whose δ is the second direction. If it is
            None or its δ is parallel to the first, a seeded random direction is used.
        on_step: called after each batch of grid points.
    """
    results = (result,) if second_result is None else (result, second_result)
    deltas = torch.cat([attack_result.delta.flatten(1).cpu() for attack_result in results])
    if not deltas[0].any():
        raise InputError("result.delta must be non-zero to define a plane, got all zeros.")
    parallel = deltas[0] / deltas[0].norm()
    orthogonal = _orthogonalise(deltas[-1], parallel)
    if has_random_axis := bool(orthogonal.norm() < _ZERO_TOLERANCE):
        noise = torch.randn(len(parallel), generator=torch.Generator().manual_seed(0))
        orthogonal = _orthogonalise(noise, parallel)
    basis = torch.stack([parallel, orthogonal / orthogonal.norm()])

    image_coordinates = torch.cat([0 * deltas[:1], deltas]) @ basis.T
    image_coordinates = image_coordinates.where(image_coordinates.abs() > _ZERO_TOLERANCE, 0)
    low, high = image_coordinates.aminmax(dim=0)
    resolution = size_policy.DECISION_MAP_RESOLUTION.select(result.original.shape)
    ticks = 1.1 * (high - low).max() * torch.linspace(-1, 1, resolution - 1)
    parallel_coordinates, orthogonal_coordinates = (
        torch.cat([(low + high)[axis] / 2 + ticks, image_coordinates[:, axis]]).unique()
        for axis in (0, 1)
    )

    offsets = torch.cartesian_prod(orthogonal_coordinates, parallel_coordinates).flip(1) @ basis
    probe = ResultProbe.from_result(model, result)
    logits = probe.compute_logits((probe.problem.x + offsets.to(probe.delta)).clamp(0, 1), on_step)
    iterate_deltas = result.trace[0].image.flatten(1) / 255 - result.original.flatten(1).cpu()
    return DecisionMap(
        results,
        has_random_axis,
        parallel_coordinates,
        orthogonal_coordinates,
        logits.T.unflatten(1, (len(orthogonal_coordinates), -1)).cpu(),
        image_coordinates,
        trajectory=iterate_deltas @ basis.T,
    )


def _orthogonalise(vector: Tensor, unit_vector: Tensor) -> Tensor:
    return vector - (vector @ unit_vector) * unit_vector
