"""Reading labelled images from arrays, a Dataset or a DataLoader, in batches of one size."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from cw_core.engine.task import get_batch_size
from cw_core.engine.validation import Images, Targets, convert_to_class_indices, validate_images
from cw_core.errors import InputError

type LabelledData = Dataset[Any] | DataLoader[Any]
SOLVER_BATCHES_PER_TASK = 4  # a task's traces stay in memory until it ends


def iterate_batches(
    images: Images | LabelledData, labels: Targets
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield N×C×H×W images and N labels. N does not depend on a DataLoader's batch size."""
    parts = _read_pairs(images) if isinstance(images, Dataset | DataLoader) else [(images, labels)]
    pending: tuple[Tensor, Tensor] | None = None
    for part_images, part_labels in parts:
        values = validate_images(part_images, quantize=False)
        if isinstance(part_images, Tensor) and part_images.is_floating_point():
            values = values.to(part_images)  # the model may need that dtype
        indices = convert_to_class_indices("labels", part_labels, len(values)).flatten()
        if pending and pending[0].shape[1:] != values.shape[1:]:
            shapes = f"{tuple(pending[0].shape[1:])} and {tuple(values.shape[1:])}"
            raise InputError(f"images must all have one shape, got {shapes}.")
        if pending:
            values, indices = torch.cat([pending[0], values]), torch.cat([pending[1], indices])
        batch_size = SOLVER_BATCHES_PER_TASK * get_batch_size(tuple(values.shape[1:]))
        *full_batches, pending = zip(
            values.split(batch_size), indices.split(batch_size), strict=True
        )
        yield from full_batches
    if pending:
        yield pending


def _read_pairs(data: LabelledData) -> Iterator[tuple[Any, Any]]:
    # Without a generator of its own, a DataLoader draws a seed from the caller's.
    loader = data if isinstance(data, DataLoader) else DataLoader(data, generator=torch.Generator())
    try:
        for item in loader:
            if not isinstance(item, list | tuple) or len(item) != 2:
                raise InputError(
                    f"images must yield (image, label) pairs, got {type(item).__name__}."
                )
            yield item[0], item[1]
    except TypeError as error:  # it cannot collate Pillow images
        raise InputError(
            f"images must yield tensors, as with transform=ToTensor(): {error}"
        ) from error
