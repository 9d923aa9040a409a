"""The models, images and targets on which attacks are measured."""

import os
import runpy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from cw_core import load_model
from cw_core.engine.device import select_device
from cw_core.experiments.probing import predict_logits
from cw_core.experiments.targets import sample_targets
from cw_core.models.inputs import open_samples
from cw_core.models.registry import load_card

MODEL_NAMES = ("mnist", "mnist-distilled-100", "mnist-robust", "cifar10", "imagenet-resnet18")
FIRST_TUNING_INDEX, FIRST_IMAGENET_TUNING_INDEX = 500, 10  # the solvers were tuned from these on


@dataclass(frozen=True)
class Workload:
    """A model and a batch of images to attack.

    Attributes:
        model: frozen, and on the same device as the tensors.
        images: N×C×H×W.
        classes: each image's target class if `is_targeted`, and otherwise the class to leave.
    """

    model_name: str
    model: nn.Module
    images: Tensor
    classes: Tensor
    is_targeted: bool = True

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, rows: slice) -> Workload:
        return replace(self, images=self.images[rows], classes=self.classes[rows])

    @property
    def targets(self) -> Tensor | None:
        """The `targets` argument of `attack`."""
        return self.classes if self.is_targeted else None

    def make_untargeted(self) -> Workload:
        """Return a copy whose classes to leave are the model's predictions."""
        predictions = predict_logits(self.model, self.images).argmax(1).to(self.classes)
        return replace(self, classes=predictions, is_targeted=False)


def load_workload(model_name: str, image_count: int, use_tuning_images: bool = False) -> Workload:
    """Return the model's first samples, each with a random target.

    The environment variable `CW_PHOTOS` can name a directory of images for ImageNet models.
    """
    card, photo_directory = load_card(model_name), os.environ.get("CW_PHOTOS")
    is_imagenet = card.samples == "imagenet"
    samples = open_samples(card, Path(photo_directory) if is_imagenet and photo_directory else None)
    first_tuning_index = FIRST_IMAGENET_TUNING_INDEX if is_imagenet else FIRST_TUNING_INDEX
    start = first_tuning_index if use_tuning_images else 0
    indices = range(len(samples))[start : start + image_count] or range(len(samples))
    device = select_device()
    model = load_model(model_name).requires_grad_(False).to(device)
    images = samples.read_batch(indices)
    targets = sample_targets(predict_logits(model, images), indices)
    torch.manual_seed(0)
    return Workload(model_name, model, images.to(device), targets.to(device))


def find_external_models(directory: Path | None) -> dict[str, Callable[[], nn.Module]]:
    """Return a loader for each model of `directory`/networks.py, by name.

    That file is executed, and must define `NAMES` and `load(name)`.
    """
    module = runpy.run_path(str(directory / "networks.py")) if directory else {}

    def load_frozen_model(name: str) -> nn.Module:
        model: nn.Module = module["load"](name)
        return model.requires_grad_(False).to(select_device())

    return {name: partial(load_frozen_model, name) for name in module.get("NAMES", ())}
