"""Reading images and samples in the input format of a named model."""

import os
from pathlib import Path
from typing import Literal

from torch import Tensor

from cw_core.data.datasets import IMAGE_SHAPES
from cw_core.data.input_format import InputFormat
from cw_core.data.samples import Samples, read_samples
from cw_core.locations import PRETRAINED
from cw_core.models.building import build_model
from cw_core.models.cards import Card
from cw_core.models.registry import load_card
lazy from cw_core.data.images import read_preprocessed_image


def read_image(
    source: str | os.PathLike[str] | bytes,
    model: str,
    reading: Literal["exact", "prepared"] | None = None,
) -> Tensor:
    """Return an image file preprocessed for a model, as 1×C×H×W in [0, 1].

    An image of the model's input size is not resampled. Any other is resized and cropped as the
    model expects or, for an MNIST model, normalised like an MNIST digit, as is a 28×28 drawing.

    Args:
        source: the file's path or contents.
        model: a name that `load_model` accepts.
        reading: the preprocessing mode for a 28×28 image and an MNIST model. "exact" keeps its
            pixels, "prepared" normalises it as a drawing, and None detects which applies.
    """
    return read_preprocessed_image(source, load_card(model).input_format, reading).image


def load_samples(name: str) -> tuple[Tensor, Tensor]:
    """Return N×C×H×W sample images in [0, 1], and their N labels.

    Args:
        name: "mnist", "cifar10", "imagenet" (at 224×224), or a name that `load_model` accepts.
    """
    samples = open_samples(load_card("imagenet-resnet18" if name == "imagenet" else name))
    return samples.read_batch(range(len(samples))), samples.labels


def open_samples(
    card: Card, source: Path | None = None, labels_file: Path | None = None
) -> Samples:
    """Open samples in the card's input format.

    Args:
        card: supplies the input format and the class names.
        source: a directory or .npz file. None selects the card's own samples.
        labels_file: a CSV of file names and labels for the directory `source`.
    """
    input_format = card.input_format
    classes = card.classes or build_model(card).card.classes
    if source is None:
        source = card.file.parent / card.samples
        if card.samples in (*IMAGE_SHAPES, "imagenet") and not source.is_dir():
            suffix = ".npz" if card.samples in IMAGE_SHAPES else ""
            source = PRETRAINED / "samples" / f"{card.samples}{suffix}"
            input_format = InputFormat(card.input_size)  # the bundled photos are already cropped
    return read_samples(source, input_format, classes, labels_file)
