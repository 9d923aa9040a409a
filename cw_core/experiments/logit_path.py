"""Evaluate the logits along the straight line x + α·δ from x to x′."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from cw_core import size_policy
from cw_core.engine.result import Result
from cw_core.engine.search.runner import ProgressCallback
from cw_core.engine.task import enable_autograd
from cw_core.experiments.probing import ResultProbe
from cw_core.experiments.targets import get_source_and_target, is_misclassified

ALPHA_EXTENSION = 0.25  # how far α extends below 0 and above 1
ALPHA_TOLERANCE = 5e-4  # of the binary search for a decision boundary


class Crossing(NamedTuple):
    """A point at which the path crosses a decision boundary."""

    alpha: float
    prediction: int  # the top class just past the boundary


@dataclass(frozen=True)
class LogitPath:
    """The model's output at each of P points on the line."""

    result: Result
    alphas: Tensor  # P; 0 is x, and 1 is x′
    images: Tensor  # P×C×H×W: x + α·δ, clipped to [0, 1]
    logits: Tensor  # P×classes
    margins: Tensor  # P
    source_class: int  # the prediction for x, or the label that an untargeted attack leaves
    target_class: int  # for an untargeted attack, the highest other class at x′
    source_exit: Crossing | None  # the first α in (0, 1] at which `source_class` is not predicted
    target_entry: Crossing | None  # the first at which `target_class` is; None if they are equal
    pearson_r: float  # between α in [0, 1] and the target's logit; NaN if that is constant


@enable_autograd()
def logit_path(
    model: nn.Module, result: Result, on_step: ProgressCallback | None = None
) -> LogitPath:
    """Evaluate `model` along x + α·δ, and locate the decision boundaries between x and x′.

    There are none to locate if an untargeted attack starts from a misclassified x.

    Args:
        model: the model that was attacked.
        result: an attack on one image.
        on_step: called after each batch of points.
    """
    probe = ResultProbe.from_result(model, result)
    points_per_unit = size_policy.LOGIT_PATH_POINTS_PER_UNIT.select(result.original.shape)
    extension_count = round(ALPHA_EXTENSION * points_per_unit)
    alphas = torch.arange(-extension_count, points_per_unit + extension_count + 1) / points_per_unit
    images = probe.interpolate_images(alphas)
    logits = probe.compute_logits(images, on_step)
    margins = probe.repeat_problem(len(alphas)).compute_margin(logits)[:, 0].cpu()
    margins[alphas == 1] = result.margin.cpu()  # as verified on the original model
    logits = logits.cpu()

    source_class, target_class = get_source_and_target(result)
    unit_interval = slice(extension_count, extension_count + points_per_unit + 1)
    predictions = logits[unit_interval].argmax(1).tolist()
    points = list(map(Crossing, alphas[unit_interval].tolist(), predictions, strict=True))

    def find_crossing(is_past_boundary: Callable[[int], bool]) -> Crossing | None:
        """Bisect the interval before the first point whose prediction is past the boundary."""
        upper = next((point for point in points[1:] if is_past_boundary(point.prediction)), None)
        if upper is None or is_misclassified(result):
            return None
        lower_alpha = upper.alpha - 1 / points_per_unit
        while upper.alpha - lower_alpha > ALPHA_TOLERANCE:
            alpha = (lower_alpha + upper.alpha) / 2
            image = probe.interpolate_images(torch.tensor([alpha]))
            prediction = int(probe.compute_logits(image).argmax())
            if is_past_boundary(prediction):
                upper = Crossing(alpha, prediction)
            else:
                lower_alpha = alpha
        return upper

    target_entry = source_exit = find_crossing(lambda prediction: prediction != source_class)
    if source_exit and source_exit.prediction != target_class:
        target_entry = find_crossing(lambda prediction: prediction == target_class != source_class)
    variables = torch.stack([alphas[unit_interval], logits[unit_interval, target_class]])
    return LogitPath(
        result,
        alphas,
        images.view(-1, *result.original.shape[1:]).cpu(),
        logits,
        margins,
        source_class,
        target_class,
        source_exit,
        target_entry,
        pearson_r=float(torch.corrcoef(variables)[0, 1]),
    )
