"""Select target classes: by name, by rank, at random, or from a result."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cw_core.engine.result import Result

RANKED_TARGETS = {"runner-up": 1, "least-likely": -1}  # indices into the logits, sorted descending


def select_ranked_class(name: str, logits: Tensor) -> int:
    """Return the class that `name`, a key of `RANKED_TARGETS`, denotes for one image's `logits`."""
    return int(logits.flatten().argsort(descending=True)[RANKED_TARGETS[name]])


def sample_other_class(source_class: int, class_count: int, seed: int) -> int:
    """Return a class drawn uniformly from all but `source_class`."""
    offset = torch.randint(1, class_count, (), generator=torch.Generator().manual_seed(seed))
    return (source_class + int(offset)) % class_count


def sample_targets(logits: Tensor, seeds: Sequence[int]) -> Tensor:
    """Return N random targets, each different from its image's prediction.

    Args:
        logits: N×classes.
        seeds: one for each image, so that its target does not depend on the rest of the batch.
    """
    predictions, class_count = logits.argmax(1).tolist(), logits.shape[1]
    return torch.tensor(
        [
            sample_other_class(prediction, class_count, seed)
            for prediction, seed in zip(predictions, seeds, strict=True)
        ]
    )


def get_source_class(result: Result) -> int:
    """Return the class that the attack of a single-image `result` starts from."""
    classes = result.original_logits.argmax(1) if result.labels is None else result.labels
    return int(classes[0])


def is_misclassified(result: Result) -> bool:
    """Return whether a single-image `result` is an untargeted attack on a misclassified x."""
    return get_source_class(result) != int(result.original_logits[0].argmax())


def get_source_and_target(result: Result) -> tuple[int, int]:
    """Return `get_source_class(result)`, and the target class.

    For an untargeted attack, the target is the highest other class at x′.
    """
    source_class = get_source_class(result)
    if result.targets is not None:
        return source_class, int(result.targets[0])
    top_class, runner_up = result.logits[0].topk(2).indices.tolist()
    return source_class, runner_up if top_class == source_class else top_class
