"""Short attacks that run at interactive rates, while a slider is dragged."""

from collections.abc import Iterator, Sequence
from itertools import batched, groupby
from typing import Any

from torch import Tensor, nn

from cw_core import size_policy
from cw_core.attacks.api import attack
from cw_core.attacks.fast.tuning import INITIAL_RUNS
from cw_core.attacks.paper.settings import Paper
from cw_core.engine.result import Result
from cw_core.engine.task import get_batch_size

RELATIVE_STEP_NORM = 1.4  # the L2 norm of one Adam step, as a multiple of the expected ‖δ‖₂
# Plain gradient descent is used where c is too small, since Adam would overshoot the minimum.
GRADIENT_DESCENT_LEARNING_RATE = 0.15


def run_preview_attack(
    model: nn.Module, image: Tensor, reference_result: Result | None, **settings: Any
) -> Result:
    """Run `attack` for a few steps.

    At a fixed c there is no warm start, which would make too small a c appear to succeed.

    Args:
        model: the model to attack.
        image: 1×C×H×W.
        reference_result: an attack on `image` without a fixed c, which sets the step size at a
            fixed c. If it is None, c is ignored.
        settings: further keyword arguments of `attack`. Its `solver` is replaced.
    """
    return attack(model, image, **settings | _select_overrides(image, reference_result, settings))


def iter_preview_attacks(
    model: nn.Module,
    image: Tensor,
    reference_result: Result | None,
    name: str,
    values: Sequence[float],
    **settings: Any,
) -> Iterator[Result]:
    """Yield `run_preview_attack` for each of `values` of the setting `name`, solved in batches."""

    def select_overrides(value: float) -> dict[str, Any]:
        return _select_overrides(image, reference_result, settings | {name: value})

    for overrides, group in groupby(values, select_overrides):
        for batch in batched(group, get_batch_size(tuple(image.shape[1:])), strict=False):
            images = image.expand(len(batch), -1, -1, -1)
            kwargs: dict[str, Any] = settings | {name: list(batch)} | overrides
            result = attack(model, images, **kwargs)
            yield from (result[index] for index in range(len(batch)))


def _select_overrides(
    image: Tensor, reference_result: Result | None, settings: dict[str, Any]
) -> dict[str, Any]:
    """Return the arguments of `attack` that make it a preview of the attack with `settings`."""
    step_count = size_policy.PREVIEW_STEP_COUNT.select(image.shape)
    if not (c := settings.get("c")) or reference_result is None:
        first_run = INITIAL_RUNS.select(image.shape)[settings.get("norm", "l2")][0]
        return {"solver": "fast", "c": None, "steps": min(first_run.step_count, 2 * step_count)}
    if reference_result.norm == "l2" and c < 1.2 * float(reference_result.c):
        solver = Paper(
            step_count, GRADIENT_DESCENT_LEARNING_RATE, box="projected", optimiser="plain"
        )
    else:
        expected_norm = max(float(reference_result.delta.norm()), 0.1)
        learning_rate = RELATIVE_STEP_NORM * expected_norm / image.numel() ** 0.5
        solver = Paper(step_count, learning_rate, box="projected", least_share=0.6)
    return {"solver": solver, "steps": step_count}
