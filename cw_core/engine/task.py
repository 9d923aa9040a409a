"""Building a validated task (a network and a problem) from a caller's arguments."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from cw_core.engine import validation
from cw_core.engine.device import lock_device, select_device
from cw_core.engine.gradients.eot import EOTNetwork
from cw_core.engine.gradients.factory import build_network
from cw_core.engine.model.wrapper import ModelWrapper
from cw_core.engine.network import Network
from cw_core.engine.problem import NORMS, Norm, Problem, create_problem
from cw_core.engine.result import Obstacle
from cw_core.errors import InputError

# Bounds memory: a batch of images holds at most this many values, by device type.
MAX_VALUES_PER_BATCH = {"cpu": 50_000, "mps": 1_000_000, "cuda": 4_000_000}


class Task(NamedTuple):
    network: Network
    problem: Problem
    kappa: Tensor
    obstacles: tuple[Obstacle, ...]
    adaptive: bool
    retry_on_rejection: bool  # solve again where the caller's model rejects a candidate
    seed: int
    output_device: torch.device  # the device of the caller's images
    classes: tuple[str, ...] = ()  # the names of the classes, if the model has them


@contextmanager
def enable_autograd() -> Iterator[None]:
    """Suspend any no_grad, inference_mode or autocast context of the caller's."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast(
            "cuda" if torch.cuda.is_available() else select_device().type, enabled=False
        ),
    ):
        yield


def get_batch_size(image_shape: tuple[int, ...]) -> int:
    """Return how many images of `image_shape` (C×H×W) are solved at once."""
    return max(1, MAX_VALUES_PER_BATCH[select_device().type] // math.prod(image_shape))


@enable_autograd()
def prepare_task(
    model: nn.Module,
    images: validation.Images,
    targets: validation.Targets = None,
    norm: Norm = "l2",
    kappa: validation.Numbers = 0.0,
    *,
    mask: validation.Mask = None,
    seed: int = 0,
    adaptive: bool = True,
    labels: validation.Targets = None,
    reject_class: int | None = None,
    quantize: bool = True,
) -> Task:
    """Validate the arguments, which are those of `attack`, and diagnose the model.

    Args:
        quantize: whether the images and the solutions are rounded to 8 bits.
    """
    if not isinstance(model, nn.Module):
        raise InputError(
            "model must be a torch.nn.Module, such as load_model(name) returns, "
            f"got {type(model).__name__}."
        )
    model = getattr(model, "_orig_mod", model)  # torch.compile would recompile for each shape
    if norm not in NORMS:
        raise InputError(f"norm must be one of {', '.join(NORMS)}, got {norm!r}.")
    seed = validation.validate_integer("seed", seed, minimum=-math.inf)
    device = select_device()
    x = validation.validate_images(images, quantize).to(device)
    image_count, image_shape = len(x), tuple(x.shape[1:])
    kappa = validation.validate_kappa(kappa, image_count).to(device)
    # Only L0 and a mask depend on which axis holds the channels.
    if (norm == "l0" or mask is not None) and (
        remedy := validation.describe_channels_last(image_shape)
    ):
        raise InputError(remedy)
    value_mask = validation.validate_mask(mask, x.shape)
    is_float_tensor = isinstance(images, Tensor) and images.is_floating_point()
    dtype = images.dtype if isinstance(images, Tensor) and is_float_tensor else torch.float32
    output_device = images.device if isinstance(images, Tensor) else torch.device("cpu")

    with lock_device(device):
        wrapper = ModelWrapper(model, x[:1], dtype)
    network, obstacles = build_network(wrapper, x, adaptive, seed)
    if image_count == 1 and not isinstance(network, EOTNetwork):
        logits = wrapper.first_logits
    else:
        batches = x.split(get_batch_size(image_shape))
        logits = torch.cat([network.predict_logits(batch) for batch in batches])
    if len(invalid := (~logits.isfinite()).nonzero()):
        row, column = invalid[0].tolist()
        raise InputError(
            f"model's logits are not finite: image {row} has {logits[row, column]} "
            f"for class {column}."
        )

    class_index = _select_class_index(logits, targets, labels, reject_class)
    problem = create_problem(x, logits, class_index, kappa, wrapper.machine_epsilon)._replace(
        mask=None if value_mask is None else value_mask.to(device),
        is_targeted=targets is not None,
        norm=norm,
        is_quantized=quantize,
    )
    if reject_class is not None and targets is None:  # a targeted margin already excludes it
        problem.other_class_mask[:, reject_class] = -math.inf
        problem = problem._replace(reject_class=int(reject_class))
    problem = problem._replace(original_margin=problem.compute_margin(logits))
    classes = _find_class_names(model, logits.shape[1])
    return Task(
        network, problem, kappa, obstacles, adaptive, adaptive, seed, output_device, classes
    )


def _find_class_names(model: nn.Module, class_count: int) -> tuple[str, ...]:
    """Return the `class_names` attribute of `model`, or of a model that it wraps, if any."""
    for module in model.modules():
        names = vars(module).get("class_names")
        if isinstance(names, list | tuple) and len(names) == class_count:
            return tuple(map(str, names))
    return ()


def _select_class_index(
    logits: Tensor,
    targets: validation.Targets,
    labels: validation.Targets,
    reject_class: int | None,
) -> Tensor:
    """Return N×1: the targets, else the labels, else the predictions among the other classes."""
    image_count, class_count = logits.shape
    given = {
        name: indices.to(logits.device)
        for name, classes in {"targets": targets, "labels": labels}.items()
        if (indices := validation.validate_classes(name, classes, image_count, class_count))
        is not None
    }
    if reject_class is not None:
        validation.validate_integer("reject_class", reject_class, minimum=0)
        validation.validate_classes("reject_class", reject_class, 1, class_count)
        if class_count < 3:
            raise InputError(f"reject_class needs at least 3 classes, got {class_count}.")
        for name, indices in given.items():
            if (indices == reject_class).any():
                raise InputError(f"{name} must not contain reject_class, got {reject_class}.")
        logits = logits.clone()
        logits[:, reject_class] = -math.inf
    return next(iter(given.values()), logits.argmax(1, keepdim=True))
