"""Measure how softmax saturates on large logits, and how its gradient vanishes."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cw_core.engine.problem import Problem
from cw_core.engine.task import enable_autograd, prepare_task
from cw_core.experiments.probing import LogitFunction, ResultProbe
from cw_core.experiments.scales import build_log_range

TEMPERATURES = tuple(build_log_range(0.1, 200))


@dataclass(frozen=True)
class Saturation:
    """F = softmax(Z/T) for one image and one model, at each T in `TEMPERATURES`."""

    logits: Tensor  # Z
    class_index: int  # the target, or the predicted class if there is no target
    probabilities: Tensor  # temperatures×classes, in float32
    softmax_gradient_norms: Tensor  # ‖∇ₓ F‖₂ for `class_index`, at each temperature
    logit_gradient_norms: Tensor  # ‖∇ₓ margin(Z/T)‖₂, at each temperature


@enable_autograd()
def measure_saturation(model: nn.Module, image: Tensor, target: int | None = None) -> Saturation:
    """Evaluate softmax and the input gradients at each temperature, for the 1×C×H×W `image`."""
    network, problem, *_ = prepare_task(model, image, target)
    probe = ResultProbe(network, problem, torch.zeros_like(problem.x))
    probability_functions = map(_build_probability_function, TEMPERATURES)
    norms = probe.compute_gradient_norms(problem.x, Problem.compute_margin, *probability_functions)
    logits = problem.original_logits[0].cpu()
    temperatures = torch.tensor(TEMPERATURES, dtype=torch.float32)
    return Saturation(
        logits,
        int(problem.class_index),
        probabilities=(logits / temperatures[:, None]).softmax(1),
        softmax_gradient_norms=norms[1:, 0],
        logit_gradient_norms=norms[0, 0] / temperatures,
    )


def _build_probability_function(temperature: float) -> LogitFunction:
    return lambda problem, logits: (logits / temperature).softmax(1).gather(1, problem.class_index)
