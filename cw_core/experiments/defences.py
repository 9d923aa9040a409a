"""Measure the effect of a preprocessing defence on predictions and on gradients."""

from typing import NamedTuple

import torch
from torch import Tensor

from cw_core.defences import DefendedModel
from cw_core.engine.gradients.eot import EOTNetwork
from cw_core.engine.model.random_state import SeededSampler
from cw_core.engine.result import Result
from cw_core.engine.task import enable_autograd, prepare_task
from cw_core.experiments.targets import get_source_class


class DefendedPrediction(NamedTuple):
    """The output of a defended model for one image."""

    image: Tensor  # C×H×W, after preprocessing; the first sample if the defence is stochastic
    logits: Tensor  # samples×classes; a deterministic defence has one sample


class MarginGradients(NamedTuple):
    """The gradient of an attack's margin at x, without BPDA or EOT. Each is C×H×W."""

    undefended: Tensor
    defended: Tensor
    resampled: Tensor  # a second sample of `defended`, which differs for a stochastic defence


@enable_autograd()
def preprocess_and_predict(defended: DefendedModel, image: Tensor) -> DefendedPrediction:
    """Run `defended` on the 1×C×H×W `image`, with a fixed seed."""
    network = prepare_task(defended, image).network
    sample_count = network.sample_counts.confirmation if isinstance(network, EOTNetwork) else 1
    sources = network.sampler.sources if isinstance(network, EOTNetwork) else frozenset()
    with torch.no_grad():
        image = image.to(network.device)
        preprocessed = SeededSampler(sources, 0).sample_logits(defended.preprocess, image, 1)[0, 0]
        sampler = SeededSampler(sources, 0)
        logits = sampler.sample_logits(network.original_model, image, sample_count)[:, 0]
    return DefendedPrediction(preprocessed.cpu(), logits.cpu())


def replay_attack(defended: DefendedModel, result: Result) -> DefendedPrediction:
    """Run `defended` on the x′ of a single-image `result`."""
    return preprocess_and_predict(defended, result.adversarial)


@enable_autograd()
def compute_margin_gradients(defended: DefendedModel, result: Result) -> MarginGradients:
    """Differentiate the margin at x, with and without the defence.

    Args:
        defended: the defended model.
        result: an attack on one image and the undefended model, which gives x and the target.
    """
    undefended_task, defended_task = (
        prepare_task(
            model, result.original, result.targets, adaptive=False, labels=get_source_class(result)
        )
        for model in (defended.network, defended)
    )
    problem, image_shape = undefended_task.problem, result.original.shape[1:]
    loss_gradients = (
        task.network.compute_logits_and_gradient(problem, problem.x)[1]
        for task in (undefended_task, defended_task, defended_task)
    )
    return MarginGradients(*(-gradient.view(image_shape).cpu() for gradient in loss_gradients))
