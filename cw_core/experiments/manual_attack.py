"""Score a manually edited image by the success criterion of an attack."""

from typing import NamedTuple

from torch import Tensor, nn

from cw_core.engine.result import Result
from cw_core.engine.task import enable_autograd
from cw_core.experiments.probing import ResultProbe


class ManualAttempt(NamedTuple):
    image: Tensor  # C×H×W
    logits: Tensor
    success: bool
    margin: float
    distance: float
    gradient: Tensor | None  # C×H×W, of the margin


@enable_autograd()
def evaluate_attempt(
    model: nn.Module, reference_result: Result, image: Tensor, with_gradient: bool
) -> ManualAttempt:
    """Verify `image` exactly as the x′ of `reference_result` was verified.

    Args:
        model: the model that was attacked.
        reference_result: an attack on one image, which gives x, the target, the norm and κ.
        image: C×H×W, an edited copy of x.
        with_gradient: whether to compute the gradient of the margin at `image`.
    """
    network, problem, delta = ResultProbe.from_result(model, reference_result)
    flat_image = image.reshape(1, -1).to(delta)
    logits = network.verify_on_original_model(problem, flat_image)
    gradient = None
    if with_gradient:
        _, loss_gradient = network.compute_logits_and_gradient(problem, flat_image)
        gradient = -loss_gradient.view(image.shape).cpu()
    margin, distance = problem.compute_margin(logits), float(problem.compute_distance(flat_image))
    success = bool(margin >= problem.success_margin)
    return ManualAttempt(image, logits[0].cpu(), success, float(margin), distance, gradient)
