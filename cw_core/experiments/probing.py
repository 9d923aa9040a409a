"""Evaluate a model's logits and gradients outside an attack, as the engine would compute them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from cw_core.engine.batches import select_rows
from cw_core.engine.device import lock_device
from cw_core.engine.network import Network
from cw_core.engine.problem import Problem
from cw_core.engine.result import Progress, Result
from cw_core.engine.search.runner import ProgressCallback
from cw_core.engine.task import get_batch_size, prepare_task
from cw_core.errors import InputError
from cw_core.experiments.targets import get_source_class

type LogitFunction = Callable[[Problem, Tensor], Tensor]  # from N×classes logits to N×1 values


def predict_logits(model: nn.Module, images: Tensor) -> Tensor:
    """Return N×classes logits on the CPU, for N×C×H×W `images` quantised to 8 bits."""
    return prepare_task(model, images).problem.original_logits.cpu()


class ResultProbe(NamedTuple):
    """The network and problem of a single-image result, for evaluating points near x.

    Images are flattened to N×D. Use the probe under `enable_autograd`.
    """

    network: Network
    problem: Problem
    delta: Tensor  # 1×D, on the network's device

    @staticmethod
    def from_result(model: nn.Module, result: Result) -> ResultProbe:
        if len(result) != 1:
            raise InputError(f"result must hold one image, got {len(result)}. Pass result[i].")
        task = prepare_task(
            model,
            result.original,
            result.targets,
            result.norm,
            result.kappa,
            labels=get_source_class(result),
        )
        delta = result.delta.flatten(1).to(task.network.device)
        return ResultProbe(task.network, task.problem, delta)

    def interpolate_images(self, alphas: Tensor) -> Tensor:
        """Return x + α·δ for each of `alphas`, clipped to [0, 1]."""
        return (self.problem.x + alphas.to(self.delta)[:, None] * self.delta).clamp(0, 1)

    def repeat_problem(self, row_count: int) -> Problem:
        """Return the problem as a batch of `row_count` identical rows."""
        return select_rows(self.problem, self.problem.class_index.new_zeros(row_count))

    def compute_logits(self, images: Tensor, on_step: ProgressCallback | None = None) -> Tensor:
        """Return N×classes logits, in batches. `images` are not quantised to 8 bits."""
        image_shape = self.network.image_shape
        batches = images.split(get_batch_size(image_shape))
        logits = []
        for index, batch in enumerate(batches):
            logits.append(self.network.compute_logits(batch))
            if on_step:
                image, original = batch[0].view(image_shape), self.problem.x.view(image_shape)
                on_step(Progress(index / len(batches), index, 0, image, original))
        return torch.cat(logits)

    def compute_gradient_norms(self, images: Tensor, *functions: LogitFunction) -> Tensor:
        """Return ‖∇ₓ function(logits)‖₂ as a functions×N tensor.

        The gradients are float32, and their norms are float64.
        """
        norms = []
        for batch in images.split(get_batch_size(self.network.image_shape)):
            with lock_device(self.network.device):
                problem = self.repeat_problem(len(batch))
                forward_pass = self.network.forward(problem, batch)
                values = [function(problem, forward_pass.output) for function in functions]
                gradients = [
                    forward_pass.compute_gradient(value, retain_graph=True) for value in values
                ]
            norms.append(torch.stack(gradients).cpu().double().norm(dim=2))
        return torch.cat(norms, 1)
