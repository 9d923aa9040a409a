"""Attack each image towards every other class."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cw_core.attacks.api import attack
from cw_core.engine.problem import Norm
from cw_core.engine.result import Result
from cw_core.engine.search.runner import ProgressCallback
from cw_core.evaluation.cases import MAX_TARGET_COUNT, has_few_classes
from cw_core.experiments.probing import predict_logits
from cw_core.experiments.trials import ExperimentGrid, Trial


def build_target_grid(
    model: nn.Module, class_count: int, norm: Norm, kappa: float
) -> ExperimentGrid[int]:
    """Return one attack for each column of `select_other_classes`, keyed by the column's index."""
    return {
        index: partial(_attack_other_class, model, target_index=index, norm=norm, kappa=kappa)
        for index in range(min(class_count - 1, MAX_TARGET_COUNT))
    }


def build_row_job(
    model: nn.Module, image: Tensor, targets: list[int], norm: Norm, kappa: float
) -> partial[Result]:
    """Return one batched attack from the 1×C×H×W `image` to each of `targets`."""
    return partial(attack, model, image.repeat(len(targets), 1, 1, 1), targets, norm, kappa)


def split_row(row: Result) -> list[Trial[int]]:
    """Return the trials of `build_target_grid`, from a `build_row_job` result for every class."""
    other_classes = select_other_classes(row.original_logits[:1])[0].tolist()
    return [Trial(index, (row[target],)) for index, target in enumerate(other_classes)]


def _attack_other_class(
    model: nn.Module,
    images: Tensor,
    _targets: object,
    target_index: int,
    on_step: ProgressCallback | None = None,
    **settings: Any,
) -> Result:
    targets = select_other_classes(predict_logits(model, images))[:, target_index]
    return attack(model, images, targets, on_step=on_step, **settings)


def select_other_classes(logits: Tensor) -> Tensor:
    """Return an N×targets tensor of classes other than each prediction, from N×classes `logits`.

    With few classes these are all the others, in index order. Otherwise they are
    `MAX_TARGET_COUNT` classes evenly spaced in rank, from the runner-up to the least likely.
    """
    ranked_classes = logits.argsort(1, descending=True)[:, 1:]
    if has_few_classes(logits.shape[1]):
        return ranked_classes.sort(1).values
    ranks = torch.linspace(0, ranked_classes.shape[1] - 1, MAX_TARGET_COUNT).round().long()
    return ranked_classes[:, ranks]


def select_grid_classes(labels: Tensor, class_count: int) -> list[int]:
    """Return the targets of a source-by-target grid: all classes or, of many, those in `labels`."""
    all_classes = list(range(class_count))
    if has_few_classes(class_count):
        return all_classes
    labelled_classes = [label for label in labels.unique().tolist() if label >= 0]
    return (labelled_classes if len(labelled_classes) > 1 else all_classes)[: MAX_TARGET_COUNT + 1]


def find_first_index_per_class(labels: Tensor, max_count: int = 10) -> list[int]:
    """Return the index of the first sample with each of the `max_count` lowest labels."""
    return [int((labels == label).nonzero()[0]) for label in labels.unique()[:max_count]]
