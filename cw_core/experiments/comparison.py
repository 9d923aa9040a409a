"""Compare the C&W attack with the baselines of the same norm."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from cw_core import size_policy
from cw_core.attacks.api import attack
from cw_core.baselines import BASELINES, PAPER_NAMES, Baseline, baseline
from cw_core.engine.problem import Norm
from cw_core.engine.result import Result
from cw_core.engine.search.runner import ProgressCallback
from cw_core.experiments.trials import ExperimentGrid

CW_NAME = "C&W"  # the attack name used alongside the keys of `BASELINES`
# Each baseline once, under its usual name.
COMPARED_BASELINES = {
    name: spec for name, spec in BASELINES.items() if name not in PAPER_NAMES.values()
}
QUERIES_PER_STEP = 3  # a query has no backward pass
MAX_TYPICAL_STEPS = 300  # on the large inputs that need an estimate, bisection ends early


class ComparisonSetting(NamedTuple):
    """The field names are CSV columns."""

    attack: str
    targeted: bool


def run_untargeted(
    run_attack: Callable[..., Result],
    *arguments: Any,
    on_step: ProgressCallback | None = None,
    **settings: Any,
) -> Result:
    """Call `run_attack` without the last of `arguments`, which is the targets."""
    return run_attack(*arguments[:-1], on_step=on_step, **settings)


def _select_baselines(image_shape: Sequence[int], norm: Norm) -> dict[str, Baseline]:
    """Return the baselines of `norm` that support `image_shape`, untargeted ones last."""
    by_goal = sorted(COMPARED_BASELINES.items(), key=lambda item: not item[1].supports_targets)
    return {
        name: spec
        for name, spec in by_goal
        if spec.norm == norm and not spec.describe_unsupported_shape(image_shape)
    }


def count_baseline_steps(image_shape: Sequence[int], norm: Norm) -> int:
    """Return the approximate cost of the baselines on one image, in gradient steps."""
    square_steps = size_policy.SQUARE_QUERY_COUNT.select(image_shape) // QUERIES_PER_STEP
    return sum(
        square_steps if name == "Square" else min(spec.typical_steps, MAX_TYPICAL_STEPS)
        for name, spec in _select_baselines(image_shape, norm).items()
    )


def build_comparison_grid(
    model: nn.Module, image_shape: Sequence[int], is_targeted: bool, norm: Norm, kappa: float
) -> ExperimentGrid[ComparisonSetting]:
    """Return C&W and each baseline of `norm` that supports `image_shape`.

    DeepFool cannot take a target, so a targeted grid pairs it with an untargeted C&W attack.
    """
    cw_attack = partial(attack, model, norm=norm, kappa=kappa)
    grid = {ComparisonSetting(CW_NAME, is_targeted): cw_attack}
    for name, spec in _select_baselines(image_shape, norm).items():
        if is_targeted and not spec.supports_targets:
            grid[ComparisonSetting(CW_NAME, False)] = partial(
                run_untargeted, attack, model, norm=norm, kappa=kappa
            )
            grid[ComparisonSetting(name, False)] = partial(
                run_untargeted, baseline, name, model, kappa=kappa
            )
        else:
            grid[ComparisonSetting(name, is_targeted)] = partial(baseline, name, model, kappa=kappa)
    return grid
