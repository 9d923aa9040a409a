"""Measure success rate and distance as functions of κ and of c.

Each value is a separate call to `attack`, so a point equals the result of its settings run alone.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from cw_core.attacks.api import attack
from cw_core.attacks.fixed_c import create_fixed_c_settings
from cw_core.attacks.paper.settings import Paper
from cw_core.engine.problem import Norm
from cw_core.engine.search.runner import ProgressCallback
from cw_core.experiments.trials import ExperimentGrid, Trial, run_trials


def build_sweep_grid(
    model: nn.Module, argument: str, values: Sequence[float], **settings: Any
) -> ExperimentGrid[float]:
    """Return one attack for each of `values`. A sweep over c gives the paper's Fig. 2.

    Args:
        model: the model to attack.
        argument: the name of the parameter of `attack` to vary.
        values: the values of that parameter.
        settings: further keyword arguments of `attack`.
    """
    arguments_by_value: dict[float, dict[str, Any]] = {
        value: settings | {argument: value} for value in values
    }
    return {
        value: partial(attack, model, **arguments)
        for value, arguments in arguments_by_value.items()
    }


def sweep_kappa(
    model: nn.Module,
    images: Tensor,
    targets: Tensor | None,
    values: Sequence[float],
    norm: Norm = "l2",
    on_step: ProgressCallback | None = None,
) -> list[Trial[float]]:
    """Attack `images` at each κ, and return one trial for each, whose `setting` is that κ.

    Args:
        model: the model to attack.
        images: N×C×H×W in [0, 1].
        targets: N class indices, or None for untargeted attacks.
        values: the values of κ.
        norm: the distance to minimise.
        on_step: a progress callback, whose `fraction` covers the whole sweep.
    """
    return run_trials(build_sweep_grid(model, "kappa", values, norm=norm), images, targets, on_step)


def build_short_search_config(images: Tensor, first_c: float) -> Paper:
    """Return settings for the paper's binary search on c, with the short descents of a fixed c.

    The trace records each c that the search tries in `c_trials`.
    """
    return replace(create_fixed_c_settings(images), first_c=first_c, searches=7)
