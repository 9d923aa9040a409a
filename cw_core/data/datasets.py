"""The full MNIST and CIFAR-10, for training."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
lazy from torchvision import datasets  # slow to import, and only needed for downloads

from cw_core.data.arrays import convert_image_array, read_arrays
from cw_core.errors import InputError

IMAGE_SHAPES = {"mnist": (1, 28, 28), "cifar10": (3, 32, 32)}
CLASS_NAMES = {
    "mnist": tuple("0123456789"),
    "cifar10": (
        *("airplane", "automobile", "bird", "cat", "deer"),
        *("dog", "frog", "horse", "ship", "truck"),
    ),
}


@dataclass(frozen=True)
class DatasetSplit:
    pixels: Tensor  # uint8, N×C×H×W
    labels: Tensor


def _download_arrays(name: str, split: str) -> tuple[np.ndarray, np.ndarray]:
    dataset_class = {"mnist": datasets.MNIST, "cifar10": datasets.CIFAR10}[name]
    try:
        directory = Path(torch.hub.get_dir()) / "data"
        dataset = dataset_class(directory, train=split == "train", download=True)
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"Could not download {name}. Check the connection, or pass --data FILE.npz."
        ) from error
    return np.asarray(dataset.data), np.asarray(dataset.targets)


def load_split(name: str, split: str, file: Path | None) -> DatasetSplit:
    """Load the "train" or "test" split of dataset `name` from `file`, or else with torchvision."""
    images, labels = read_arrays(file, split) if file else _download_arrays(name, split)
    class_indices = range(len(CLASS_NAMES[name]))
    source_name = str(file or name)
    if labels is None or labels.dtype.kind in "SU" or not np.isin(labels, class_indices).all():
        actual = "no such array" if labels is None else np.unique(labels)[-12:].tolist()
        raise InputError(
            f"y_{split} in {source_name} must contain {name} labels from 0 to "
            f"{class_indices[-1]}, got {actual}."
        )
    pixels = convert_image_array(images, IMAGE_SHAPES[name], source_name)
    return DatasetSplit(pixels, torch.from_numpy(labels.astype(np.int64)))
