"""The public `robustness` function: each image's minimum adversarial distance, with self-checks."""

import io
import math
import tempfile
from collections.abc import Iterable, Sized
from dataclasses import replace

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from cw_core.engine import validation
from cw_core.engine.gradients.eot import EOTNetwork
from cw_core.engine.problem import Norm
from cw_core.engine.search.runner import ProgressCallback, rescale_progress
from cw_core.engine.task import Task, enable_autograd, prepare_task
from cw_core.errors import InputError
from cw_core.evaluation import self_checks
from cw_core.evaluation.accuracy import Robustness, concatenate_robustness, create_robustness
from cw_core.evaluation.batching import LabelledData, iterate_batches
from cw_core.evaluation.deterministic import attack_deterministic_model
from cw_core.evaluation.epsilons import Epsilons, validate_epsilons
from cw_core.evaluation.stochastic import attack_stochastic_model


@enable_autograd()
def robustness(
    model: nn.Module,
    images: validation.Images | LabelledData,
    labels: validation.Targets = None,
    norm: Norm = "linf",
    seed: int = 0,
    on_step: ProgressCallback | None = None,
    *,
    eps: float | Iterable[float] | None = None,
    adaptive: bool = True,
    quantize: bool = False,
    reject_class: int | None = None,
) -> Robustness:
    """Find, for each image, the nearest image in [0, 1] that `model` misclassifies.

    Args:
        model: maps N×C×H×W images in [0, 1] to logits.
        images: N×C×H×W, as for `attack`; or a Dataset or DataLoader of (image, label) pairs.
        labels: each image's true class. None if `images` holds them.
        norm: "linf", "l2" or "l0".
        seed: seeds the restarts, and the forward passes of a stochastic model.
        on_step: receives progress reports.
        eps: one value or several. An image's search then stops once its outcome at each is decided,
            and the result gives the accuracy at these values only. None gives the whole curve.
        adaptive: if false, run a naive evaluation, with the plain gradient and no self-checks.
        quantize: if true, round `images` to 8 bits and allow only 8-bit adversarial images.
        reject_class: the class by which a detector rejects an image. A rejected adversarial image
            is no success, and a rejected clean image counts as misclassified.
    """
    epsilons = validate_epsilons(eps)
    is_streamed = isinstance(images, Dataset | DataLoader)
    if is_streamed == (labels is not None):
        raise InputError(
            "labels must hold each image's true class, or be None if images is a Dataset or "
            f"DataLoader; got {type(labels).__name__} with {type(images).__name__}."
        )
    dataset = images.dataset if isinstance(images, DataLoader) else images
    total_count = len(dataset) if isinstance(dataset, Sized) else 0
    parts: list[Robustness] = []
    start = 0
    with tempfile.TemporaryFile() if is_streamed else io.BytesIO() as image_file:
        for batch, batch_labels in iterate_batches(images, labels):
            task = prepare_task(
                model, batch, None, norm, seed=seed, adaptive=adaptive, labels=batch_labels,
                reject_class=reject_class, quantize=quantize,
            )  # fmt: skip
            total = max(total_count, start + len(batch))
            on_batch_step = rescale_progress(on_step, start, len(batch), total, start)
            part = _evaluate_task(task, epsilons, on_batch_step)
            start += len(batch)
            if is_streamed:  # keep the images on disk, so that memory stays bounded
                image_file.write(part.adversarial.cpu().numpy().tobytes())
                part = replace(part, adversarial=torch.empty(0))
            parts.append(part)
        if not parts:
            raise InputError(f"images must not be empty, got an empty {type(images).__name__}.")
        result = concatenate_robustness(parts)
        if not is_streamed:
            return result
        image_file.flush()
        stored = np.memmap(image_file, np.float32, "c", shape=(start, *task.network.image_shape))
        return replace(result, adversarial=torch.from_numpy(stored))


def _evaluate_task(task: Task, epsilons: Epsilons, on_step: ProgressCallback | None) -> Robustness:
    problem = task.problem
    is_beaten = torch.zeros_like(problem.target_margin, dtype=torch.bool)
    if isinstance(task.network, EOTNetwork):
        adversarial, draws, obstacles = attack_stochastic_model(task, on_step)
    else:
        adversarial, draws, obstacles, is_beaten = attack_deterministic_model(
            task, epsilons, on_step
        )
    distance = draws[:, (draws.shape[1] - 1) // 2, None]
    failures = {}
    if task.adaptive:
        is_checked = self_checks.select_checked_images(distance, epsilons)
        is_unbounded = distance >= (1 if problem.norm == "linf" else math.inf)
        is_valid = self_checks.check_gradients(task, adversarial, is_checked & ~is_unbounded)
        failures = {"unbounded": is_unbounded, "gradient": ~is_valid, "audit": is_beaten}
    failed_rows = {name: mask.flatten().tolist() for name, mask in failures.items()}
    failed_checks = [
        next((name for name, has_failed in failed_rows.items() if has_failed[row]), "")
        for row in range(len(distance))
    ]
    adversarial = adversarial.view(-1, *task.network.image_shape).to(task.output_device)
    return create_robustness(
        draws.to(task.output_device), adversarial, failed_checks, problem.norm,
        problem.is_quantized, obstacles, epsilons,
    )  # fmt: skip
